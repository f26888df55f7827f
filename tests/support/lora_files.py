"""LoRA files with everything that other trainers put in them, under ComfyUI's names."""

import kit
import torch

from framekiln.core.families.anima.parts import dit_naming
from framekiln.core.families.hunyuan15 import names

LINEARS = {
    "anima": ["blocks.0.self_attn.v_proj", "blocks.1.mlp.layer1", "blocks.1.mlp.layer2", "final_layer.linear"],
    "hunyuan15": [
        "double_blocks.0.img_attn.qkv",
        "double_blocks.0.txt_attn.qkv",
        "double_blocks.1.img_attn.proj",
        "final_layer.adaLN_modulation.1",
    ],
}
OTHERS = {
    "anima": ["blocks.0.self_attn.q_norm", "t_embedding_norm"],
    "hunyuan15": ["double_blocks.0.img_attn.norm.key_norm", "txt_in.individual_token_refiner.blocks.0.norm1"],
}
NOT_LINEAR = {"anima": [], "hunyuan15": ["img_in.proj", "cond_type_embedding"]}

STACKS = {
    **{f"{kind}-{axis}": [(kind, axis, 1.0)] for kind in ("lora", "lokr", "loha") for axis in ("rows", "columns")},
    "weak": [("lora", "rows", 0.4)],
    "negative": [("lokr", "columns", -0.6)],
    "differences": [("diff", None, 0.7)],
    "stacked": [
        ("lora", None, 0.5),
        ("lokr", None, 0.8),
        ("diff", None, 0.6),
        ("lora", "columns", 0.7),
        ("loha", "rows", 1.2),
        ("lora", "rows", 0.5),
        ("lora", None, 1.0),
    ],
}
"""Each file's kind, the axis of its DoRA magnitudes and its strength."""


def host_weights(model):
    return kit.in_file_naming(model, "dit", dit_naming if model.family.name == "anima" else names.host)


def _factors(kind, weight):
    """With the change that they make at an alpha of 1."""
    rows, columns = weight.flatten(1).shape
    size = weight.std()
    if kind == "lokr":
        left, a, b = torch.randn(4, 2), torch.randn(rows // 4, 2), torch.randn(2, columns // 2) * size
        return {"lokr_w1": left, "lokr_w2_a": a, "lokr_w2_b": b}, torch.kron(left, a @ b) / 2
    up, down = torch.randn(rows, 2), torch.randn(2, columns) * size
    if kind == "lora":
        kernel = weight.shape[2:]
        pair = {"lora_up.weight": up.view(rows, 2, *kernel), "lora_down.weight": down.view(2, -1, *kernel)}
        return pair, up @ down / 2
    a, b = torch.randn(rows, 2), torch.randn(2, columns)
    return {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": a, "hada_w2_b": b}, (up @ down) * (a @ b) / 2


def _file(family, weights, kind, axis, strength):
    """The file's tensors. Merges them into `weights` too."""
    tensors = {}
    modules = LINEARS[family] + OTHERS[family] * (kind == "diff") + NOT_LINEAR[family] * (kind in ("lora", "diff"))
    for module in modules:
        name, weight = f"diffusion_model.{module}", weights[f"{module}.weight"]
        if kind == "diff":
            for key, ending in ((f"{module}.weight", "diff"), (f"{module}.bias", "diff_b")):
                if key in weights:
                    tensors[f"{name}.{ending}"] = torch.randn_like(weights[key]) * weight.abs().mean()
                    weights[key] = weights[key] + strength * tensors[f"{name}.{ending}"]
            continue
        factors, change = _factors(kind, weight)
        tensors |= {f"{name}.{key}": value for key, value in (factors | {"alpha": torch.tensor(1.0)}).items()}
        before = weight.flatten(1)
        after = before + change
        if axis:
            norms = before.norm(dim=1, keepdim=True) if axis == "rows" else after.norm(dim=0, keepdim=True)
            lengths = norms * (0.6 + 0.8 * torch.rand_like(norms))
            tensors[f"{name}.dora_scale"] = lengths.view(*lengths.shape, *weight.shape[2:])
            after = after * lengths / norms
        weights[f"{module}.weight"] = before.lerp(after, strength).view_as(weight)
    return tensors


def stack(model, name, folder):
    """The model with the stack's files applied, and its DiT's weights with them merged."""
    family, weights = model.family.name, host_weights(model)
    for place, (kind, axis, strength) in enumerate(STACKS[name]):
        file = kit.saved(_file(family, weights, kind, axis, strength), folder / family / name / f"{place}.safetensors")
        model = model.with_lora(file, strength)
    return model, weights
