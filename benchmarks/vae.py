"""HunyuanVideo 1.5's VAE along time, beside diffusers' pass over the whole clip, in the same tiles.

On a GPU it has its full size, with random weights, and takes 848x480x121 in bf16. The CPU gets a narrow one and a small
clip, which shows only that the two agree.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLHunyuanVideo15
from harness import DEVICE, finish, peak_bytes, relative_error
from torch import Tensor

from framekiln.core.families.hunyuan15 import along_time
from framekiln.core.families.hunyuan15.family import Hunyuan15
from framekiln.core.families.hunyuan15.vae_layers import use_lean_attention
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae
from framekiln.core.model.base import Loaded
from framekiln.core.model.vae_memory import VaeWork
from framekiln.core.settings.model import VaeOptions

GPU = DEVICE.type == "cuda"
FRAMES, HEIGHT, WIDTH, TILE = (121, 480, 848, 256) if GPU else (9, 64, 96, 64)
DTYPE = torch.bfloat16 if GPU else torch.float32


class WholePass(Hunyuan15):
    def encode_pixels(self, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensor:
        return loaded.nets["vae"].encoder(pixels).chunk(2, dim=1)[0]

    def decode_pixels(self, loaded: Loaded, raw: Tensor, options: VaeOptions) -> Tensor:
        return loaded.nets["vae"].decoder(raw)


def random_vae() -> Any:
    torch.manual_seed(0)
    with DEVICE:
        net = AutoencoderKLHunyuanVideo15(**{} if GPU else {"block_out_channels": (8, 16, 16, 32, 64)})
    use_lean_attention(net)
    return torch.nn.Module.to(net, DTYPE).requires_grad_(False)


def measured(case: Callable[[], Tensor]) -> tuple[Tensor, float, int]:
    """Its result, seconds and peak bytes."""
    results: list[Tensor] = []
    began = time.perf_counter()
    peak = peak_bytes(lambda: results.append(case()))
    return results[0], time.perf_counter() - began, peak


def main() -> None:
    net = random_vae()
    weights = sum(parameter.nbytes for parameter in net.parameters())
    loaded = Loaded({"vae": net}, DEVICE, DTYPE, {})
    ours = open_model("tiny-hunyuan15")  # For the latent's shape and scale, which are those of the full size.
    whole = replace(ours, family=WholePass())
    inputs = {
        "decode": torch.randn(1, 32, FRAMES // 4 + 1, HEIGHT // 16, WIDTH // 16),
        "encode": torch.rand(1, 3, FRAMES, HEIGHT, WIDTH) * 2 - 1,
    }
    figures: dict[str, float] = {}
    for verb, x in inputs.items():
        code, results = getattr(vae, verb), {}
        side = TILE // 16 if verb == "decode" else TILE
        for name, model, tile in (("whole", whole, TILE), ("ours", ours, TILE), ("untiled", ours, 0)):
            options = VaeOptions(tile=tile, patch_convolutions=not GPU)  # Or the small clip would be one piece.
            if tile:  # cuDNN plans each shape on first use.
                code(model, loaded, x[..., :side, :side], options)
            results[name], seconds, peak = measured(partial(code, model, loaded, x, options))
            figures |= {f"{verb}_{name}_seconds": seconds, f"{verb}_{name}_gib": (weights + peak) / 2**30}
            if model is ours:
                values = along_time.values_at_work(net, VaeWork(FRAMES, tile**2 or HEIGHT * WIDTH, verb == "encode"))
                figures[f"{verb}_{name}_estimate_gib"] = (weights + values * DTYPE.itemsize) / 2**30
            print(f"{verb}, {name}: {seconds:.1f} s, {(weights + peak) / 2**30:.2f} GiB", flush=True)
        figures[f"{verb}_error"] = error = relative_error(results["ours"], results["whole"])
        assert error < 8 * torch.finfo(DTYPE).eps + 1e-5, f"The two ways to {verb} differ by {error}."
    finish(**figures)


if __name__ == "__main__":
    main()
