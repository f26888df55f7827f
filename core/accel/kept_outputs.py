"""Keeping the outputs of a block's costly operations, so that its recomputation skips them.

They are caught at the dispatcher, so it works on anyone's block, compiled or not.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Keep(IntEnum):
    """What a block keeps for its backward pass. Each includes those before it, and saves less time for a byte."""

    INPUTS = 0
    ATTENTION = 1
    PRODUCTS = 2
    EVERYTHING = 3


_ATTENTION = {
    f"aten::_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
}
_PRODUCTS = {
    **dict.fromkeys(("aten::mm", "aten::linear", "aten::_scaled_mm"), 0),
    **dict.fromkeys(("framekiln::int8_linear", "comfy_kitchen::int8_linear"), 0),
    "aten::addmm": 1,
}
"""The place of each one's input among its arguments."""
_MOST_WIDENING = 8
"""A product that widens its rows by more, as a LoRA's second does, is cheaper to repeat than to copy."""


class DivergedError(RuntimeError):
    """A block's recomputation ran other operations than its forward pass."""


class KeptOutputs:
    """For one call of a block."""

    def __init__(self, keep: Keep, limit: int | None = None) -> None:
        """`limit` is how many costly operations a recomputation gets to, as it stops short of the last ones."""
        self._keep = keep
        self._limit = limit
        self._seen: list[object] = []
        self._kept: dict[int, Any] = {}
        self.recomputed: list[tuple[Keep | None, int]] = []
        """For each costly operation of the recomputation: what keeps it, and the bytes of its output."""

    def recording(self) -> TorchDispatchMode:
        return _Catching(self._record)

    def replaying(self) -> TorchDispatchMode:
        return _Catching(self._replay)

    def _record(self, place: int, operation: Any, args: Any, kwargs: Any) -> Any:
        self._seen.append(_signature(operation, args))
        result = operation(*args, **kwargs)
        kind = _kind(operation, args, result)
        if kind and kind <= self._keep and (self._limit is None or place < self._limit):
            self._kept[place] = _copied(result)  # LoRAs, the host and the compiler all write over outputs.
        return result

    def _replay(self, place: int, operation: Any, args: Any, kwargs: Any) -> Any:
        if self._keep and self._seen[place : place + 1] != [_signature(operation, args)]:
            raise DivergedError("a block ran other operations when it was recomputed")
        if (result := self._kept.pop(place, None)) is None:
            result = operation(*args, **kwargs)
        elif "out" in kwargs:
            result = kwargs["out"].copy_(result)
        outputs = result if isinstance(result, tuple) else (result,)
        size = sum(output.nbytes for output in outputs if isinstance(output, Tensor))
        self.recomputed[place:] = [(_kind(operation, args, result), size)]
        return result


class _Catching(TorchDispatchMode):
    """Hands the costly operations to `handle`, numbered in their order."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[int, Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle
        self._count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled block would run eagerly."""
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name(operation) is None:
            return operation(*args, **kwargs or {})
        self._count += 1
        return self._handle(self._count - 1, operation, args, kwargs or {})


@cache
def _name(operation: Any) -> str | None:
    """None unless it is costly."""
    name = operation.name().partition(".")[0]
    return name if name in _ATTENTION or name in _PRODUCTS else None


def _kind(operation: Any, args: Any, result: Any) -> Keep | None:
    name = _name(operation)
    if name not in _PRODUCTS:
        return Keep.ATTENTION
    return Keep.PRODUCTS if result.shape[-1] <= _MOST_WIDENING * args[_PRODUCTS[name]].shape[-1] else None


def _signature(operation: Any, args: Any) -> object:
    return operation, [value.shape for value in args if isinstance(value, Tensor)]


def _copied(value: Any) -> Any:
    """With the same strides, which compiled code asserts."""
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device).copy_(value)
