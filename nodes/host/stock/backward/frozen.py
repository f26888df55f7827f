"""Frozen weights in the backward pass. Autograd keeps none: the host is asked for each again.

The host hands out a copy that it has moved, cast, patched or dequantized, often in a buffer that it reuses.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from .....core.accel.products import reporting_fallbacks
from .....core.accel.training_products import FEATURE, announce, fused_kernels
from .....core.patching import patched
from .....core.report import Report
from .....core.settings.train import TrainSettings
from .....core.weights.quantized import MIN_ROWS, suits_8_bits
from ...int8_kernels import KitchenProducts, offer_int8_kernels
from ..formats import dense, is_plain
from ..structure import linear_layers
from . import int8

Fetch = Callable[[], Tensor]

_INT8_WITHIN = 0.1
"""Rounding random inputs causes about 0.01. Any other weight causes about 1.4."""


def is_frozen(layer: Any) -> bool:
    """A linear layer of any other class may compute something else, and is left to autograd."""
    return type(layer).__module__ == comfy.ops.__name__


@contextmanager
def frozen_linear_layers(
    net: nn.Module, settings: TrainSettings, report: Report, device: torch.device | None = None
) -> Iterator[None]:
    """By default forward is the host's own, with its quantized products, and backward dequantizes."""
    layers = {path: layer for path, layer in linear_layers(net) if is_frozen(layer)}
    products = {layer: _Products(layer.forward, partial(_dense_gradient, layer)) for layer in layers.values()}
    with ExitStack() as stack:
        if settings.int8_products != "off":
            device = device or comfy.model_management.get_torch_device()
            products |= _in_int8(layers, settings.int8_products, device, report)
            stack.enter_context(reporting_fallbacks(report))
        for layer, pair in products.items():
            stack.enter_context(patched(layer, forward=partial(_forward, pair)))
        yield


class _Products(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], Tensor]


def _forward(products: _Products, input: Tensor) -> Tensor:
    return _FrozenLinear.apply(input, products)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, products: _Products) -> Tensor:
        context.products = products
        return products.forward(x.detach()).detach()  # A view could not be written to, as the host will.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.products.backward(gradient), None


def _dense_gradient(layer: Any, gradient: Tensor) -> Tensor:
    with _weights(layer, gradient) as (weight, _):
        return _smoothed(layer, gradient @ weight)


@torch.no_grad()
def _in_int8(layers: dict[str, Any], setting: str, device: torch.device, report: Report) -> dict[Any, _Products]:
    layers = {path: layer for path, layer in layers.items() if int8.is_int8(layer)}
    if not layers:
        report.not_engaged[FEATURE] = "the model has no layers that ComfyUI keeps in int8: load an int8 file of it"
        return {}
    offer_int8_kernels()
    kernels = fused_kernels(device, next(iter(layers.values())).weight.dtype, report)
    if not kernels:
        return {}
    rotations: dict[int, Tensor | None] = {}
    products = {}
    for path, layer in layers.items():
        group = int8.rotated_group(layer)
        if first := group not in rotations:
            rotations[group] = int8.rotation(layer, device)
        ours = int8.Int8Products(layer, rotations[group])
        hosts = group and kernels[0] == KitchenProducts.name  # Its kernel rotates as it rounds.
        products[layer] = _Products(
            layer.forward if hosts else partial(_int8_output, ours, layer.forward),
            partial(_int8_gradient, ours) if setting == "both" else partial(_dense_gradient, layer),
        )
        if first and not _as_assumed(layer, products[layer], device):
            report.not_engaged[FEATURE] = f"in {path} they differ from the products of the weight that ComfyUI gives"
            return {}
    announce(setting, len(products), kernels, report)
    return products


def _int8_output(ours: int8.Int8Products, hosts: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return ours.linear(_smoothed(ours.layer, x)) if suits_8_bits(x, ours.layer.weight) else hosts(x)


def _int8_gradient(ours: int8.Int8Products, gradient: Tensor) -> Tensor:
    if not suits_8_bits(gradient, ours.layer.weight):
        return _dense_gradient(ours.layer, gradient)
    return _smoothed(ours.layer, ours.input_gradient(gradient))


def _as_assumed(layer: Any, products: _Products, device: torch.device) -> bool:
    """The self-check holds the dequantized weight against the host's forward, and this holds int8 against that."""
    generator = torch.Generator().manual_seed(0)
    gradient, x = (
        torch.randn(MIN_ROWS, width, generator=generator).to(device, layer.weight.dtype) for width in layer.weight.shape
    )
    found = products.forward(x), products.backward(gradient)
    expected = assumed_output(layer, x), _dense_gradient(layer, gradient)
    return all(
        torch.dist(ours.float(), theirs.float()) <= _INT8_WITHIN * theirs.float().norm()
        for ours, theirs in zip(found, expected, strict=True)
    )


def assumed_output(layer: Any, x: Tensor) -> Tensor:
    """Of the layer that backward differentiates."""
    with _weights(layer, x) as (weight, bias):
        return functional.linear(_smoothed(layer, x), weight, bias)


def dense_weight(layer: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """With the host's patches, and in no buffer of the host's."""
    if not is_frozen(layer):
        return dense(layer.weight, dtype).to(device)
    with _weights(layer, torch.empty(0, dtype=dtype, device=device)) as (weight, _):
        return weight.clone()


@contextmanager
def _weights(layer: Any, like: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    with torch.no_grad():
        weight, bias, stream = comfy.ops.cast_bias_weight(layer, like, offloadable=True)
        try:
            yield dense(weight, like.dtype), bias
        finally:
            comfy.ops.uncast_bias_weight(layer, weight, bias, stream)


def _smoothed(layer: Any, x: Tensor) -> Tensor:
    """AWQ files scale a layer's input."""
    scale = getattr(layer, "pre_quant_scale", None)
    return x if scale is None else x * scale.to(x)


class WeightCasts:
    """Stands in for the host's `cast_bias_weight`, for the norms and convolutions that autograd differentiates."""

    def __init__(self) -> None:
        self._cast = comfy.ops.cast_bias_weight
        self._latest: tuple[Tensor, Fetch] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Process-wide."""
        try:
            with patched(comfy.ops, cast_bias_weight=self._private_cast):
                yield
        finally:
            self._latest = None

    def refetch(self, tensor: Tensor) -> Fetch | None:
        """How to get `tensor` again, if it is the weight that was just cast or a view of it."""
        if self._latest is None or not is_plain(tensor):
            return None
        weight, fetch = self._latest
        if tensor.untyped_storage().data_ptr() != weight.untyped_storage().data_ptr():
            return None
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: fetch().as_strided(*view)

    def _private_cast(self, layer: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with torch.inference_mode():  # The host's transfer buffers may be inference tensors.
            weight, bias, *stream = self._cast(layer, *args, **kwargs)
        if not torch.is_grad_enabled() or not is_plain(weight):
            return weight, bias, *stream
        own = weight.clone(), None if bias is None else bias.clone()
        if stream:
            comfy.ops.uncast_bias_weight(layer, weight, bias, *stream)
        if weight.ndim > 1:
            self._latest = own[0], partial(self._fetch, layer, weight.dtype, weight.device)
        return *own, *(None for _ in stream)

    def _fetch(self, layer: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        with _weights(layer, torch.empty(0, dtype=dtype, device=device)) as (weight, _):
            return weight.clone()
