"""The int8 products as two PyTorch operators, which run the first kernel that agrees with the reference.

The compiler and a dispatch mode see one operator with a new output. Neither has a derivative of its own.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..gate import GateStatus, RowGate
from . import reference
from .launch import LONG, TritonProducts

TOLERANCE = 0.01
"""Our kernels round the input as the reference does. The output may differ by its last bit: 0.8% in bf16."""
HOST_TOLERANCE = 0.05
"""Another program rounds some inputs the other way. A wrong product is off by about 100%."""


class Products(Protocol):
    """As the reference's functions."""

    name: str

    def obstacle(self, capability: tuple[int, int]) -> str | None: ...

    def linear(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor: ...

    def input_gradient(self, gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor: ...


class Route(NamedTuple):
    products: Products
    forward: RowGate
    backward: RowGate

    @classmethod
    def of(cls, products: Products, tolerance: float) -> "Route":
        pairs = (products.linear, reference.linear), (products.input_gradient, reference.input_gradient)
        return cls(products, *(RowGate(products.name, *pair, tolerance=tolerance, long=LONG) for pair in pairs))

    def obstacle(self, capability: tuple[int, int]) -> str | None:
        return self.forward.failure or self.backward.failure or self.products.obstacle(capability)


ROUTES = [Route.of(TritonProducts(), TOLERANCE)]
"""The host's come first. They last for the process, as Triton's compiled kernels do."""


def offer(products: Products) -> None:
    """The host's fused kernels."""
    if all(route.products.name != products.name for route in ROUTES):
        ROUTES.insert(0, Route.of(products, HOST_TOLERANCE))


def routes(capability: tuple[int, int]) -> list[Route]:
    """Forward takes the first. Backward takes the last, as only ours folds the weight's scales in as it rounds."""
    return [route for route in ROUTES if route.obstacle(capability) is None]


def obstacle(capability: tuple[int, int]) -> str | None:
    """Why a card of this compute capability would be left with the reference."""
    reasons = [f"{route.products.name}: {route.obstacle(capability)}" for route in ROUTES]
    return None if routes(capability) else "; ".join(reasons)


def start_run() -> None:
    for route in ROUTES:
        route.forward.start_run()
        route.backward.start_run()


def statuses() -> list[GateStatus]:
    return [gate.status for route in ROUTES for gate in (route.forward, route.backward)]


@torch.library.custom_op("framekiln::int8_linear", mutates_args=())
def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., inputs] times an int8 weight [outputs, inputs], whose fp32 scale is one value or one for each row."""
    _check(x, weight, scale, bias, axis=1)
    usable = routes(_capability(x.device))
    return _on_rows(usable[0].forward if usable else reference.linear, x, len(weight), weight, scale, bias)


@torch.library.custom_op("framekiln::int8_input_gradient", mutates_args=())
def int8_input_gradient(gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """[..., outputs] back through the same weight."""
    _check(gradient, weight, scale, None, axis=0)
    usable = routes(_capability(gradient.device))
    product = usable[-1].backward if usable else reference.input_gradient
    return _on_rows(product, gradient, weight.shape[1], weight, scale)


@int8_linear.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@int8_input_gradient.register_fake
def _(gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], weight.shape[1])


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def _on_rows(product: Callable[..., Tensor], x: Tensor, width: int, *others: Any) -> Tensor:
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], width)
    # Kernels launch on the current device, wherever the tensors are.
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        rows = product(x.reshape(-1, x.shape[-1]), *others)
    return torch.ops.aten._unsafe_view(rows, (*x.shape[:-1], width))  # Autograd refuses writes to an ordinary view.


def _check(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, axis: int) -> None:
    """The kernels would read out of bounds where torch raises."""
    if (weight.dtype, weight.ndim, scale.dtype) != (torch.int8, 2, torch.float32) or not x.is_floating_point():
        raise ValueError("an int8 product takes a float input, an int8 matrix and fp32 scales")
    fits = x.shape[-1] == weight.shape[axis] and scale.numel() in (1, len(weight))
    if not fits or (bias is not None and bias.shape != (len(weight),)):
        raise ValueError(f"the input {list(x.shape)}, its scales or its bias do not fit a weight {list(weight.shape)}")
    if any(tensor is not None and tensor.device != x.device for tensor in (weight, scale, bias)):
        raise ValueError(f"the input is on {x.device}, and the weight, its scales or its bias are not")
