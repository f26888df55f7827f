"""Frozen weights in the backward pass. Autograd keeps none: the host is asked for each again.

The host hands out a copy that it has moved, cast, patched or dequantized, often in a buffer that it reuses.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from .....core.patching import patched
from .....core.report import Report
from .....core.settings.train import TrainSettings
from ..formats import dense, is_plain
from ..structure import linear_layers

Fetch = Callable[[], Tensor]


def is_frozen(layer: Any) -> bool:
    """A linear layer of any other class may compute something else, and is left to autograd."""
    return type(layer).__module__ == comfy.ops.__name__


@contextmanager
def frozen_linear_layers(net: nn.Module, settings: TrainSettings, report: Report) -> Iterator[None]:
    with ExitStack() as stack:
        for _, layer in linear_layers(net):
            if is_frozen(layer):
                stack.enter_context(patched(layer, forward=partial(_forward, layer, layer.forward)))
        yield


def _forward(layer: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return _FrozenLinear.apply(input, layer, forward)


class _FrozenLinear(torch.autograd.Function):
    """Forward is the host's own, with its quantized products."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Any, forward: Callable[[Tensor], Tensor]) -> Tensor:
        context.layer = layer
        return forward(x.detach()).detach()  # A view could not be written to, as the host will.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with _weights(context.layer, gradient) as (weight, _):
            return _smoothed(context.layer, gradient @ weight), None, None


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
