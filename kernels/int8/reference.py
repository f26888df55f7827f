"""The int8 products in plain PyTorch. Inputs are [tokens, features], and weights [outputs, inputs]."""

import torch
from torch import Tensor

STEP = 1 / 127
"""Of a token's largest value."""
SCALE_FLOOR = 1e-30
"""A token of zeros would divide by zero. A gradient times a weight's scale is often below 1e-12."""
_TOKENS_AT_ONCE = 2048
"""Each has several 32-bit temporaries."""


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Values and a column of scales. A token that is not finite gets a scale that is not."""
    x = x.float()
    scale = (x.abs().amax(dim=1, keepdim=True) * STEP).clamp_min_(SCALE_FLOOR)
    return (x / scale).round_().to(torch.int8), scale


def linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    output = x.new_empty(len(x), len(weight))
    for piece, target in zip(x.split(_TOKENS_AT_ONCE), output.split(_TOKENS_AT_ONCE), strict=True):
        rows = _product(piece, weight).mul_(scale.reshape(1, -1))
        target.copy_(rows if bias is None else rows.add_(bias))
    return output


def input_gradient(gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """The sum runs over the weight's rows, so their scales go into the gradient before it is rounded."""
    output, transposed = gradient.new_empty(len(gradient), weight.shape[1]), weight.t().contiguous()
    for piece, target in zip(gradient.split(_TOKENS_AT_ONCE), output.split(_TOKENS_AT_ONCE), strict=True):
        target.copy_(_product(piece.float() * scale.reshape(1, -1), transposed))
    return output


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """The sums are exact either way. cuBLAS takes only some shapes, and most CPUs are faster in fp64 than in int8."""
    values, token_scale = quantize(x)
    if x.is_cuda and len(x) > 16 and weight.shape[0] % 32 == 0 and weight.shape[1] % 16 == 0:
        sums = torch._int_mm(values.contiguous(), weight.contiguous().t())
    else:
        sums = values.double() @ weight.double().t()
    return sums.float().mul_(token_scale)
