"""The upper speed tiers: compiling block by block, and fusing the query, key and value projections."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import brief
from ..report import Report
from ..timing import FastPath
from ..weights.stored_formats import FP8
from .attention import layers_of
from .blocks import wrapped
from .hardware import Hardware

_GRAPHS = 64
"""A graph per kind of call: first or later step, masked or not, with a LoRA or not, training or not, per device."""


def _compile(function: Callable[..., Any], autotune: bool, whole: bool) -> Callable[..., Any]:
    """Emulating the casts keeps 16-bit results close to the eager ones, at no cost."""
    options: Any = {"emulate_precision_casts": True, "max_autotune": autotune}
    return torch.compile(function, fullgraph=whole, options=options)


def compile_path(autotune: bool, report: Report) -> FastPath:
    return FastPath("compile", "per block, dynamic shapes" + (", autotuned" if autotune else ""), report)


def obstacle(blocks: Sequence[nn.Module], hardware: Hardware) -> str | None:
    """Why compiling would fail, where that is known beforehand."""
    if hardware.device.type != "cuda":
        return None
    if importlib.util.find_spec("triton") is None:
        return "it needs Triton, which on Windows is the package triton-windows"
    has_fp8 = any(weight.dtype in FP8 for block in blocks for weight in block.parameters())
    if has_fp8 and (0, 0) < hardware.capability < (8, 9):
        return "Triton has no fp8 before the RTX 40 series, so choose int8 to compile"
    return None


@contextmanager
def compiled(
    blocks: Sequence[nn.Module], path: FastPath, *, autotune: bool = False, whole: bool = False
) -> Iterator[None]:
    """Blocks share their graphs, and the token axes are dynamic, so a new prompt or size compiles nothing.

    If compiling fails, that call and all later ones run eagerly, and the report says so. With `whole`, a block that
    would take more than one graph is such a failure. The backward pass compiles later, and fails in `backward()`.
    """

    def wrap(place: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        fast = _compile(forward, autotune, whole)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                if path.on:
                    _mark_token_axes((args, kwargs))
                    with _settings():
                        return fast(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                path.turn_off(f"it failed ({brief(error)}), so the blocks ran eagerly")
                path.failed_in_pass = torch.is_grad_enabled()
            return forward(*args, **kwargs)

        return call

    with wrapped(blocks, wrap):
        yield


def _mark_token_axes(arguments: Any) -> None:
    """Any may be one but a width. Widths and plain numbers stay constants, which compiles sooner to faster code."""
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            is_mask = leaf.ndim == 4 and leaf.shape[1] == 1
            torch._dynamo.maybe_mark_dynamic(leaf, list(range(leaf.ndim if is_mask else leaf.ndim - 1)))


@contextmanager
def _settings() -> Iterator[None]:
    """Sizes that are equal by chance must not be taken for one size, or another prompt would recompile."""
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    with torch._dynamo.config.patch(cache_size_limit=_GRAPHS), shapes.patch(use_duck_shape=False):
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
