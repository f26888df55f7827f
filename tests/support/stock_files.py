"""Random files that the stock loaders accept, which the tiny models' mostly aren't."""

import re

import torch
from kit import saved
from oracles import oracle_json


def random_layout(name, path, resize=lambda key, shape: shape, prefix="", dtype=torch.bfloat16):
    """The real layout with random values. `resize` may change a tensor's shape, or leave it out by returning None."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    pool = torch.randn(1 << 20, generator=generator).to(dtype)
    for key, shape in oracle_json(f"layouts/{name}.json")["keys"].items():
        if (shape := resize(key, shape)) is None:
            continue
        count, offset = torch.Size(shape).numel(), int(torch.randint(1 << 19, (), generator=generator))
        values = pool[offset : offset + 500_009].repeat(count // 500_009 + 1)[:count].view(shape)  # A prime period.
        scale = 0.5 * (count / shape[0]) ** -0.5 if len(shape) > 1 and "gamma" not in key else 0.1
        tensors[prefix + key] = values * scale + bool(re.search(r"norm[^.]*\.weight|gamma", key))
    return saved(tensors, path)


def narrow_anima(path):
    """Off the published widths the host assumes 10 blocks and 16 heads, and its adapter has one size only."""
    sizes = {2048: 192, 4096: 384, 6144: 576, 8192: 768, 128: 12}

    def resize(key, shape):
        if key.startswith("llm_adapter"):
            return shape
        return None if re.match(r"blocks\.\d\d", key) else [sizes.get(side, side) for side in shape]

    return random_layout("anima_dit", path, resize, "net.")
