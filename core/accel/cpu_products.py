"""Faster routes to large fp32 products on x86 CPUs, as timed on AMD's, where the default library is slow."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..report import Report
from .products import MIN_ROWS

MIN_FEATURES = 512
"""Below this, the overhead per call eats the gain."""


class Route(nn.Linear):
    """Takes the place of a layer's class, and leaves its weights alone."""

    description: str

    @staticmethod
    def gains(narrow: int, wide: int) -> bool:
        return narrow >= MIN_FEATURES

    def product(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.numel() < MIN_ROWS * self.in_features:
            return super().forward(x)
        return self.product(x)


class OneDnn(Route):
    """It uses AVX-512 whoever made the CPU, and has no backward pass."""

    description = "the large ones go through oneDNN"

    def product(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, "none", [], "")


class WeightFirst(Route):
    """The transposed product. Only a feed-forward's oblong layers gain, and its hidden values can stay transposed."""

    description = "the feed-forward's are taken weight first"

    @staticmethod
    def gains(narrow: int, wide: int) -> bool:
        return narrow >= MIN_FEATURES and wide >= 4 * narrow

    def product(self, x: Tensor) -> Tensor:
        y = (self.weight @ x.reshape(-1, self.in_features).T).T.unflatten(0, x.shape[:-1])
        y = y if self.out_features > self.in_features else y.contiguous()
        return y if self.bias is None else y.add_(self.bias)


def route(device: torch.device, dtype: torch.dtype) -> type[Route] | None:
    if device.type != "cpu" or dtype != torch.float32:
        return None
    instructions = torch.backends.cpu.get_cpu_capability()
    if instructions == "AVX512" and torch.backends.mkldnn.is_available():
        return OneDnn
    return WeightFirst if instructions == "AVX2" else None


@contextmanager
def rerouted(net: nn.Module, way: type[Route], report: Report) -> Iterator[None]:
    layers = [m for m in net.modules() if type(m) is nn.Linear and way.gains(*sorted(m.weight.shape))]
    if layers:
        report.engaged["CPU products"] = f"{way.description} (exact up to rounding)"
    try:
        for layer in layers:
            layer.__class__ = way
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
