"""The number formats of a network's weights."""

from typing import Any

import comfy.float
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ....core.errors import KilnError
from .structure import linear_layers

_PLAIN = (Tensor, nn.Parameter)


def is_plain(tensor: object) -> bool:
    return type(tensor) in _PLAIN


def dense(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return (weight.dequantize() if isinstance(weight, QuantizedTensor) else weight).to(dtype)


def quantization(layer: Any) -> str | None:
    """The host's name for the layer's format, if that has 8 bits or fewer."""
    weight = layer.weight
    if isinstance(weight, QuantizedTensor):
        return str(layer.quant_format)
    return str(weight.dtype).removeprefix("torch.") if weight.element_size() == 1 else None


def requantized(layer: Any, weight: Tensor) -> Tensor:
    """`weight` as it comes back from the layer's format, into which the host merges a LoRA."""
    if isinstance(layer.weight, QuantizedTensor):
        return dense(layer.set_weight(weight.clone(), seed=1, return_weight=True), weight.dtype)
    return comfy.float.stochastic_rounding(weight.clone(), layer.weight.dtype, seed=1).to(weight.dtype)


def require_known_formats(net: nn.Module, model: str) -> None:
    """Other packs' loaders keep weights in forms that only their own forward understands."""
    for path, layer in linear_layers(net):
        weight = getattr(layer, "weight", None)
        if isinstance(weight, QuantizedTensor) or (
            weight is not None and is_plain(weight) and weight.is_floating_point()
        ):
            continue
        kind = type(layer if weight is None or is_plain(weight) else weight).__qualname__
        kind = "GGUF" if "GGML" in kind else kind
        raise KilnError(
            f"{model} holds {kind} weights, in {path} for one, and no gradient can be taken through those: "
            "load a bf16, fp16, fp8, int8 or nvfp4 file of the model with ComfyUI's own loader."
        )
