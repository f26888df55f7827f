"""Changing an object for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes on an instance or a module. Afterwards its own are back, and those of its class show again."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def as_forward(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`partial`, to stand in for a layer's `forward`.

    The compiler knows a method by its function, and anything else by its identity: a graph for each block and run.
    """
    return MethodType(_call, _Partial(function, first))


@dataclass
class _Partial:
    function: Callable[..., Any]
    first: tuple[Any, ...]


def _call(bound: _Partial, *args: Any, **kwargs: Any) -> Any:
    return bound.function(*bound.first, *args, **kwargs)
