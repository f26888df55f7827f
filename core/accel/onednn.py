"""fp32 products through oneDNN on a CPU with AVX-512, which PyTorch's default library leaves unused on AMD's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..report import Report
from .products import MIN_ROWS

MIN_FEATURES = 512
"""Below this, oneDNN's overhead per call eats the gain."""


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return wide and device.type == "cpu" and dtype == torch.float32


class _OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.numel() < MIN_ROWS * self.in_features:  # The kernel has no backward pass.
            return super().forward(x)
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, "none", [], "")


@contextmanager
def onednn_products(net: nn.Module, report: Report) -> Iterator[None]:
    layers = [m for m in net.modules() if type(m) is nn.Linear and min(m.in_features, m.out_features) >= MIN_FEATURES]
    if layers:
        report.engaged["oneDNN"] = "for the large fp32 products (exact up to rounding)"
    try:
        for layer in layers:
            layer.__class__ = _OneDnnLinear
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
