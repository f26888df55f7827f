"""Random models at real widths, as files that we, diffusers and the host can each load."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from harness import DEVICE
from safetensors.torch import save_file
from torch import nn

from framekiln.core.devices import pick_dtype
from framekiln.core.families.opening import open_model
from framekiln.core.model.component import Component
from framekiln.core.model.model import Model
from framekiln.core.weights.checkpoint import Checkpoint

DTYPE = pick_dtype("auto", DEVICE)


def _rounded(net: nn.Module) -> Any:
    """Rounded to bf16, as published weights are."""
    return nn.Module.to(nn.Module.to(net, torch.bfloat16), DEVICE, DTYPE).requires_grad_(False).eval()


def stock_anima(blocks: int) -> dict[str, Any]:
    """The padding mask is given as a 17th channel, which spares torchvision and favours the peer if anything."""
    from diffusers import AnimaTextConditioner, CosmosTransformer3DModel

    torch.manual_seed(0)
    settings = {"rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None, "concat_padding_mask": False}
    dit = CosmosTransformer3DModel(17, 16, 16, 128, blocks, **settings)
    return {"dit": _rounded(dit), "adapter": _rounded(AnimaTextConditioner())}


def stock_hunyuan(blocks: int, heads: int) -> dict[str, Any]:
    from diffusers import HunyuanVideo15Transformer3DModel

    torch.manual_seed(0)
    return {"dit": _rounded(HunyuanVideo15Transformer3DModel(num_attention_heads=heads, num_layers=blocks))}


def as_ours(tiny: str, nets: dict[str, Any], folder: Path, dtype: torch.dtype = torch.bfloat16) -> Model:
    """The tiny model with these networks in place of its own, through a single file that the host loads too."""
    model, rows = open_model(tiny), dict[str, dict[int, torch.Tensor]]()
    for role, net in nets.items():
        for key, value in net.named_parameters():
            source = model.family.parts[role].lora_namings[0](key)
            rows.setdefault(source.key, {})[source.part] = value.roll(len(value) // 2, 0) if source.swapped else value
    tensors = {key: torch.cat([parts[n] for n in sorted(parts)]).to("cpu", dtype) for key, parts in rows.items()}
    save_file(tensors, file := folder / f"{tiny}.safetensors")
    parts = {role: model.family.parts[role].from_file(Checkpoint.open(file)) for role in nets}
    components = {role: Component(spec) for role, spec in parts.items() if spec}
    return replace(model, components={"vae": model.components["vae"], **components})


def anima_prompt(tokens: int = 55) -> dict[str, torch.Tensor]:
    return {"states": torch.randn(tokens, 1024), "t5_ids": torch.randint(32_000, (tokens,), dtype=torch.int32)}
