"""Compiling the host's blocks. The compiler cannot follow how the host fetches a weight, so it gets plain ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from .....core.accel import compile as compiler
from .....core.accel.hardware import describe
from .....core.patching import as_forward, patched
from ..formats import is_plain
from ..structure import linear_layers
from .frozen import is_frozen


def obstacle(patcher: Any, blocks: Sequence[nn.Module]) -> str | None:
    """Why plain weights would not give what the host computes, as the model is loaded now."""
    layers = [layer for block in blocks for layer in block.modules()]
    weights = [weight for block in blocks for weight in block.parameters()]
    if patcher.injections:
        return "the model has a bypass LoRA: apply it with Load LoRA to compile"
    if not all(map(is_plain, weights)):
        return "ComfyUI's quantized layers cannot be compiled safely: load a 16-bit file, or one in plain fp8"
    if any(weight.device != patcher.load_device for weight in weights) or any(
        getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None) for layer in layers
    ):
        return "ComfyUI streams or patches some of the weights at each call, which cannot be compiled safely"
    return compiler.obstacle(blocks, describe(patcher.load_device))


@contextmanager
def traceable_weights(net: nn.Module) -> Iterator[None]:
    """Process-wide. It changes only what the compiler sees."""
    with ExitStack() as stack:
        stack.enter_context(patched(comfy.ops, cast_bias_weight=partial(_cast, comfy.ops.cast_bias_weight)))
        for _, layer in linear_layers(net):
            if is_frozen(layer):
                stack.enter_context(patched(layer, forward=as_forward(_linear, layer, layer.forward)))
        yield


def _linear(layer: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return forward(input)
    return functional.linear(input, *_plain(layer, input.dtype))


def _cast(cast: Callable[..., Any], layer: Any, input: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() or input is None or args or kwargs.keys() - {"offloadable"}:
        return cast(layer, input, *args, **kwargs)
    return (*_plain(layer, input.dtype), None) if kwargs.get("offloadable") else _plain(layer, input.dtype)


def _plain(layer: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    weight, bias = (None if value is None else value.to(dtype) for value in (layer.weight, layer.bias))
    return weight, bias
