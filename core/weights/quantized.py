"""Weights in fewer bits, and layers that keep them so.

They are plain tensors with a scale, not a tensor subclass: offload and safetensors take them as they are, and
nothing depends on a library that has to match the user's PyTorch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.int8.ops import int8_input_gradient, int8_linear

SCALE_FLOOR = 1e-12
"""A row of zeros would otherwise divide by zero."""
INT4_GROUP = 64
MIN_ROWS = 32
"""For an 8-bit product. Trimmed text and modulation have fewer, and gain nothing. cuBLAS refuses 16 or under."""
_ROWS_AT_ONCE = 2048
_LIMITS = {torch.int8: 127, torch.float8_e4m3fn: 448}

QuantizedMatmul = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
"""Rows [n, in] times a quantized weight and its scale, in 8-bit arithmetic. None where that is no gain."""


class QuantizedWeight(NamedTuple):
    values: Tensor
    """int8, fp8 or a 16-bit float in the weight's shape; or uint8 [rows, bytes], holding two 4-bit values each."""
    scale: Tensor | None
    """fp32: a scalar, [rows, 1], or for 4 bits [rows, groups, 1]."""

    def dequantize(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values, scale = self
        if scale is None:
            return values.to(dtype)
        if values.dtype == torch.uint8:
            groups = torch.stack([values & 15, values >> 4], dim=-1).view(len(values), -1, INT4_GROUP)
            return (groups.to(dtype) - 8).mul_(scale).flatten(1)[:, : math.prod(shape[1:])].reshape(shape)
        if values.dtype == torch.int8 and values.is_cuda and not torch.compiler.is_compiling():
            # A GPU converts as it multiplies, in one pass. PyTorch has no such product for fp8.
            rows = values.flatten(1)
            return torch.mul(rows, scale, out=torch.empty_like(rows, dtype=dtype)).view(shape)
        return values.to(dtype, copy=True).flatten(1).mul_(scale).view(shape)


def to_8_bits(weight: Tensor, dtype: torch.dtype, *, per_row: bool = True) -> QuantizedWeight:
    rows = weight.flatten(1)
    limit = _LIMITS[dtype]
    low, high = rows.aminmax(dim=1, keepdim=True) if per_row else rows.aminmax()
    scale = (torch.maximum(-low, high).float() / limit).clamp_min(SCALE_FLOOR)
    scaled = rows.float() / scale
    scaled = scaled.clamp_(-limit, limit) if dtype.is_floating_point else scaled.round_()
    return QuantizedWeight(scaled.to(dtype).view(weight.shape), scale)


def to_4_bits(weight: Tensor) -> QuantizedWeight:
    """Each group's largest value lands exactly on -8, so that all sixteen levels are used."""
    rows = weight.flatten(1).float()
    groups = functional.pad(rows, (0, -rows.shape[1] % INT4_GROUP)).view(len(rows), -1, INT4_GROUP)
    scale = groups.gather(-1, groups.abs().argmax(dim=-1, keepdim=True)) / -8
    scale = scale.where(scale.abs() > SCALE_FLOOR, SCALE_FLOOR)
    levels = (groups / scale).round_().add_(8).clamp_(0, 15).byte().view(len(rows), -1, 2)
    return QuantizedWeight(levels[..., 0] | levels[..., 1] << 4, scale)


def set_quantized_weight(
    layer: Any, weight: QuantizedWeight, compute_dtype: torch.dtype, product: QuantizedMatmul | None = None
) -> None:
    """Make a Linear or a convolution keep its weight quantized."""
    layer.dense_shape = tuple(layer.weight.shape)
    layer.compute_dtype = compute_dtype
    layer.product = product
    layer.weight = nn.Parameter(weight.values, requires_grad=False)
    layer.register_buffer("weight_scale", weight.scale, persistent=False)
    if isinstance(layer, nn.Linear):
        layer.__class__ = QuantizedLinear
    else:
        layer._conv_forward = partial(_convolve, layer)


def fits_8_bits(weight: Tensor) -> bool:
    """Tensor cores load 16 bytes at a time."""
    return weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0


def suits_8_bits(x: Tensor, weight: Tensor) -> bool:
    return x.numel() >= MIN_ROWS * x.shape[-1] and fits_8_bits(weight)


def is_quantized(layer: nn.Module) -> bool:
    return "dense_shape" in vars(layer)


def dense_weight(layer: Any) -> Tensor:
    if not is_quantized(layer):
        return layer.weight
    return QuantizedWeight(layer.weight, layer.weight_scale).dequantize(layer.dense_shape, layer.compute_dtype)


@contextmanager
def weights_only(net: nn.Module) -> Iterator[None]:
    """For the while no layer rounds its input, with gradients or without."""
    products = {layer: layer.product for layer in net.modules() if isinstance(layer, QuantizedLinear)}
    try:
        for layer in products:
            layer.product = None
        yield
    finally:
        for layer, product in products.items():
            layer.product = product


def _convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return type(layer)._conv_forward(layer, x, dense_weight(layer), bias)


class QuantizedLinear(nn.Linear):
    weight_scale: Tensor | None
    dense_shape: tuple[int, ...]
    compute_dtype: torch.dtype
    product: QuantizedMatmul | None
    """For sampling."""
    int8_products = "off"
    """For training, as its setting of that name."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.compute_dtype)
        if self.int8_products != "off" and suits_8_bits(x, self.weight):
            return _Int8Matmul.apply(x, self.weight, self.weight_scale, self.bias, self.int8_products == "both")
        if torch.is_grad_enabled():
            return _DequantizedMatmul.apply(x, self.weight, self.weight_scale, self.bias, self.dense_shape)
        fused = self.product is int8_linear  # It adds the bias too, and has no wide temporaries.
        if fused:
            if suits_8_bits(x, self.weight):
                return int8_linear(x, self.weight, self.weight_scale, self.bias)
            return functional.linear(x, dense_weight(self), self.bias)
        rows = self._quantized_matmul(x.flatten(0, -2), self.product) if self.product and x.ndim > 1 else None
        if rows is None:
            return functional.linear(x, dense_weight(self), self.bias)
        return (rows if self.bias is None else rows.add_(self.bias)).unflatten(0, x.shape[:-1])

    def _quantized_matmul(self, x: Tensor, product: QuantizedMatmul) -> Tensor | None:
        """Unfused, a product has several 32-bit temporaries, so a long input goes in pieces. Scales are per row."""
        if torch.compiler.is_compiling() or len(x) <= _ROWS_AT_ONCE:
            return product(x, self.weight, self.weight_scale)
        pieces = math.ceil(len(x) / _ROWS_AT_ONCE)
        output = x.new_empty(len(x), self.out_features)
        for piece, target in zip(x.tensor_split(pieces), output.tensor_split(pieces), strict=True):
            if (rows := product(piece, self.weight, self.weight_scale)) is None:
                return None
            target.copy_(rows)
        return output


class _DequantizedMatmul(torch.autograd.Function):
    """Dequantizes again going backward. Plain autograd would keep every dense weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, scale: Tensor | None, bias: Tensor | None, shape: tuple) -> Tensor:
        ctx.save_for_backward(values, scale)
        ctx.shape = shape
        if scale is None or not _scales_rows(x, values):
            return functional.linear(x, QuantizedWeight(values, scale).dequantize(shape, x.dtype), bias)
        rows = functional.linear(x, values.to(x.dtype)) * scale.flatten()
        return (rows if bias is None else rows + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        values, scale = ctx.saved_tensors
        if scale is None or not _scales_rows(grad, values):
            return grad @ QuantizedWeight(values, scale).dequantize(ctx.shape, grad.dtype), None, None, None, None
        return (grad * scale.flatten()).to(grad.dtype) @ values.to(grad.dtype), None, None, None, None


def _scales_rows(x: Tensor, values: Tensor) -> bool:
    """Text and modulation have few rows. Scaling those spares an fp8 weight its second pass; fp16 would overflow."""
    if values.dtype != torch.float8_e4m3fn or x.dtype == torch.float16 or torch.compiler.is_compiling():
        return False
    if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype:
        return False
    return 8 * math.prod(x.shape[:-1]) <= values.shape[1]


class _Int8Matmul(torch.autograd.Function):
    """The gradient passes the input's rounding as if it were not there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, both: bool) -> Tensor:
        ctx.save_for_backward(values, scale)
        ctx.both = both
        return int8_linear(x, values, scale, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        values, scale = ctx.saved_tensors
        if ctx.both:
            return int8_input_gradient(grad, values, scale), None, None, None, None
        return grad @ QuantizedWeight(values, scale).dequantize(values.shape, grad.dtype), None, None, None, None
