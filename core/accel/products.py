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


def int8_product_avx2(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor | None:
    """Without VNNI `_int_mm` leaves oneDNN and is 25 times slower than fp32. Sums of two products must fit 16 bits
    there, so activations get 7 bits."""
    if not _suits(x, weight) or scale is None:
        return None
    values, token_scale = to_8_bits(x, torch.int8, limit=63)
    assert token_scale is not None
    return _onednn_int8(values.add_(64).view(torch.uint8), weight, scale).mul_(token_scale).to(x.dtype)


@torch.library.custom_op("framekiln::onednn_int8", mutates_args=())
def _onednn_int8(values: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """`values` are offset by 64. It is an operator because torch.compile cannot trace a packed weight."""
    packed = torch.ops.onednn.qlinear_prepack(weight, list(values.shape))
    scales, zeros = scale.flatten().expand(len(weight)).contiguous(), torch.zeros(len(weight), dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        values, 1.0, 64, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@_onednn_int8.register_fake
def _onednn_int8_shape(values: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return values.new_empty(values.shape[0], weight.shape[0], dtype=torch.float32)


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
    """None where int8 can only save memory."""
    if hardware.device.type == "cpu":
        instructions = torch.backends.cpu.get_cpu_capability()
        if instructions == "AVX512" and torch.cpu._is_vnni_supported():
            return int8_product
        return int8_product_avx2 if instructions.startswith("AVX") else None
    return int8_product if hardware.capability >= (8, 0) else None
