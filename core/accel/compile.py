"""The upper speed tiers: compiling block by block, and fusing the query, key and value projections."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import brief
from ..report import Report
from .attention import layers_of
from .blocks import wrapped

_GRAPHS = 64
"""A graph per kind of call: first or later step, masked or not, with a LoRA or not, training or not, per device."""


def _compile(function: Callable[..., Any], autotune: bool) -> Callable[..., Any]:
    """Emulating the casts keeps 16-bit results close to the eager ones, at no cost."""
    return torch.compile(function, dynamic=True, options={"emulate_precision_casts": True, "max_autotune": autotune})


@contextmanager
def compiled(blocks: Sequence[nn.Module], autotune: bool, report: Report) -> Iterator[None]:
    """Blocks share their graphs, and shapes are dynamic, so a new prompt or size compiles nothing.

    If compiling fails, that call and all later ones run eagerly, and the report says so.
    """
    working = True
    report.engaged["compile"] = "per block, dynamic shapes" + (", autotuned" if autotune else "")

    def wrap(place: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        fast = _compile(forward, autotune)

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal working
            try:
                if working:
                    with _settings():
                        return fast(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                working = False
                report.engaged.pop("compile", None)
                report.not_engaged["compile"] = f"it failed ({brief(error)}), so the blocks ran eagerly"
            return forward(*args, **kwargs)

        return call

    with wrapped(blocks, wrap):
        yield


@contextmanager
def _settings() -> Iterator[None]:
    """Sizes that are equal by chance must not be taken for one size, or another prompt would recompile."""
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    with torch._dynamo.config.patch(recompile_limit=_GRAPHS), shapes.patch(use_duck_shape=False):
        yield


@contextmanager
def fused_projections(net: nn.Module, report: Report) -> Iterator[None]:
    """The three weights become views of one, so it takes no more memory."""
    layers: list[Any] = [layer for layer in layers_of(net) if "fused" in vars(layer)]
    groups = [(layer.to_q, layer.to_k, layer.to_v) for layer in layers]
    if not groups or any(type(linear) is not nn.Linear for group in groups for linear in group):
        report.not_engaged["fused QKV"] = "it needs dense projections without a LoRA, in Anima or HunyuanVideo 1.5"
        yield
        return
    try:
        with torch.inference_mode(False):
            for layer, group in zip(layers, groups, strict=True):
                layer.fused = tuple(_joined([getattr(linear, name) for linear in group]) for name in ("weight", "bias"))
        report.engaged["fused QKV"] = "one product for queries, keys and values"
        yield
    finally:
        for layer in layers:
            layer.fused = None


def _joined(parameters: list[Any]) -> Tensor | None:
    if parameters[0] is None:
        return None
    whole = torch.cat(parameters)
    for parameter, part in zip(parameters, whole.chunk(3), strict=True):
        parameter.data = part
    return whole


def project(layer: Any, tokens: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values of a self-attention layer, each [batch, tokens, heads, head size]."""
    if layer.fused is None:
        parts = [linear(tokens) for linear in (layer.to_q, layer.to_k, layer.to_v)]
    else:
        parts = list(nn.functional.linear(tokens, *layer.fused).chunk(3, dim=-1))
    return tuple(part.unflatten(-1, (layer.heads, -1)) for part in parts)
