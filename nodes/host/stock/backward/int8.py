"""int8 products, forward and backward, on the host's int8 weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from .....core.weights.quantized import fits_8_bits
from .....kernels.int8.ops import int8_input_gradient, int8_linear
from ..formats import quantization


def is_int8(layer: Any) -> bool:
    """Not where the file asks for full precision, nor where the host dequantizes to patch a weight at each call."""
    stored = quantization(layer) == "int8_tensorwise" and fits_8_bits(layer.weight) and "forward" not in vars(layer)
    return stored and not (layer._full_precision_mm or layer.weight_function or layer.bias_function)


def rotated_group(layer: Any) -> int:
    """ConvRot turns each group of so many inputs, to spread their outliers. 0 without it."""
    params = layer.weight._params
    return params.convrot_groupsize if getattr(params, "convrot", False) else 0


def rotation(layer: Any, device: torch.device) -> Tensor | None:
    """From a stored row's group to the weight's. It is what the host makes of an identity, whatever its matrix."""
    if not (group := rotated_group(layer)):
        return None
    params = replace(layer.weight._params, scale=torch.ones(group, 1), orig_shape=(group, group))
    identity = QuantizedTensor(torch.eye(group, dtype=torch.int8), layer.weight._layout_cls, params)
    return identity.to(torch.float32).dequantize().to(device, layer.weight.dtype)


@dataclass(frozen=True)
class Int8Products:
    layer: Any
    rotation: Tensor | None

    def linear(self, x: Tensor) -> Tensor:
        with self._stored(x) as (values, scale, bias):
            return int8_linear(x if self.rotation is None else _turned(x, self.rotation.T), values, scale, bias)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        with self._stored(gradient) as (values, scale, _):
            result = int8_input_gradient(gradient, values, scale)
        return result if self.rotation is None else _turned(result, self.rotation)

    @contextmanager
    def _stored(self, like: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Asked for in any type but its own, a weight would come dequantized."""
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self.layer, dtype=self.layer.weight.dtype, device=like.device, bias_dtype=like.dtype, offloadable=True
        )
        try:
            yield weight._qdata, weight._params.scale.float(), bias
        finally:
            comfy.ops.uncast_bias_weight(self.layer, weight, bias, stream)


def _turned(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.reshape(-1, len(rotation)) @ rotation.to(x.dtype)).to(x.dtype).view(x.shape)
