"""Matrix products in 8-bit arithmetic. Activations are scaled token by token, and weights row by row."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...kernels.int8 import ops
from ..report import Report
from ..weights.quantized import MIN_ROWS, QuantizedMatmul, fits_8_bits, to_8_bits
from .hardware import Hardware


def _suits(x: Tensor, weight: Tensor) -> bool:
    return len(x) >= MIN_ROWS and fits_8_bits(weight)


def int8_product(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor | None:
    """Unfused, for oneDNN on a CPU with VNNI."""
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
    """None where int8 can only save memory.

    Unfused, a GPU's product moves far more memory than bf16's. Without VNNI a CPU's is many times slower than fp32.
    """
    if hardware.device.type == "cpu":
        fast = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_vnni_supported()
        return int8_product if fast else None
    return None if ops.obstacle(hardware.capability) else ops.int8_linear


@contextmanager
def reporting_fallbacks(report: Report) -> Iterator[None]:
    """Of the fused int8 kernels, for the while."""
    ops.start_run()
    try:
        yield
    finally:
        report.not_engaged |= {status.name: status.why_not for status in ops.statuses() if status.why_not}
