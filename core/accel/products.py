"""Matrix products in 8-bit arithmetic. Activations are scaled token by token, and weights row by row."""

import torch
from torch import Tensor

from ..weights.quantized import QuantizedMatmul, to_8_bits
from .hardware import Hardware

MIN_ROWS = 32
"""Trimmed text and modulation have fewer. They gain nothing, and CUDA's int8 product refuses 16 or under."""


def _suits(x: Tensor, weight: Tensor) -> bool:
    return len(x) >= MIN_ROWS and weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0


def int8_product(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor | None:
    """cuBLAS on a GPU, and oneDNN on a CPU with VNNI."""
    if not _suits(x, weight) or scale is None:
        return None
    values, token_scale = to_8_bits(x, torch.int8)
    assert token_scale is not None
    return (torch._int_mm(values, weight.t()) * token_scale).mul_(scale.reshape(1, -1)).to(x.dtype)


def fp8_product(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor | None:
    """The scales are applied afterwards: the kernels that take one per row are not on every card that has fp8."""
    if not _suits(x, weight):
        return None
    values, token_scale = to_8_bits(x, torch.float8_e4m3fn)
    assert token_scale is not None
    one = token_scale.new_ones(())
    rows = torch._scaled_mm(values, weight.t(), one, one, out_dtype=torch.float32).mul_(token_scale)
    return (rows if scale is None else rows.mul_(scale.reshape(1, -1))).to(x.dtype)


def int8_route(hardware: Hardware) -> QuantizedMatmul | None:
    """None where int8 can only save memory. Without VNNI a CPU's int8 product is many times slower than fp32."""
    if hardware.device.type == "cpu":
        fast = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_vnni_supported()
    else:
        fast = hardware.capability >= (8, 0)
    return int8_product if fast else None
