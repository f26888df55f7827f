"""Weights that are stored at 8 bits, and stay at 8 bits in memory."""

import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import KilnError
from .checkpoint import Checkpoint

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BOOKKEEPING = r"(.*\.)?(scaled_fp8|scale_weight|scale_input|weight_scale|input_scale|comfy_quant)$"
"""Keys that describe a quantization and are no weights themselves."""

_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def check_formats(checkpoint: Checkpoint) -> None:
    """Refuse, by name, every quantization but plain and scaled fp8."""
    try:
        layers = json.loads(checkpoint.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        described = [layer for name, layer in layers.items() if name.startswith(checkpoint.prefix)]
        notes = (checkpoint.read(key) for key in checkpoint.tensors if key.endswith(".comfy_quant"))
        described += [json.loads(note.numpy().tobytes()) for note in notes]
        formats = {str(layer["format"] if isinstance(layer, dict) else layer) for layer in described}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise KilnError(
            f"{checkpoint.path} has a damaged description of its quantization: download it again."
        ) from error
    if unknown := sorted(formats.difference(_FORMATS)):
        raise KilnError(f"{checkpoint.path} is quantized as {', '.join(unknown)}: use a bf16, fp16 or fp8 file.")
    for name in (*layers, *(checkpoint.prefix + key for key in checkpoint.tensors if key.endswith(".comfy_quant"))):
        weight = name.removeprefix(checkpoint.prefix).removesuffix(".comfy_quant") + ".weight"
        if weight in checkpoint and checkpoint.dtype(weight) in FP8 and _scale_key(checkpoint, weight) is None:
            raise KilnError(f"{checkpoint.path} is incomplete, as {weight} lacks its scale: download it again.")


def read_scale(checkpoint: Checkpoint, key: str) -> Tensor | None:
    """What the weight `key` is multiplied by: a scalar, or a column with a value per row."""
    name = _scale_key(checkpoint, key)
    if name is None:
        return None
    scale = checkpoint.read(name).float()
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.numel() != checkpoint.shape(key)[0] or len(checkpoint.shape(key)) != 2:
        raise KilnError(f"{checkpoint.path} scales {key} block by block: use a bf16, fp16 or fp8_scaled file.")
    return scale.reshape(-1, 1)


def _scale_key(checkpoint: Checkpoint, key: str) -> str | None:
    names = (key.removesuffix("weight") + suffix for suffix in ("weight_scale", "scale_weight"))
    return next((name for name in names if name in checkpoint), None) if key.endswith(".weight") else None


def widen(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    wide = weight.to(dtype)
    return wide if scale is None else wide.mul_(scale)


class Fp8Linear(nn.Linear):
    """Widens its weight for each call."""

    weight_scale: Tensor | None
    compute_dtype: torch.dtype

    @classmethod
    def adopt(cls, layer: nn.Linear, scale: Tensor | None, compute_dtype: torch.dtype) -> None:
        layer.__class__ = cls
        layer.register_buffer("weight_scale", scale, persistent=False)
        vars(layer)["compute_dtype"] = compute_dtype

    def forward(self, x: Tensor) -> Tensor:
        return _WidenedProduct.apply(x.to(self.compute_dtype), self.weight, self.weight_scale, self.bias)


class _WidenedProduct(torch.autograd.Function):
    """Widens again going backward. Plain autograd would keep every widened weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return functional.linear(x, widen(weight, scale, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        weight, scale = ctx.saved_tensors
        return grad @ widen(weight, scale, grad.dtype), None, None, None
