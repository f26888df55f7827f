"""Standing in for the `forward` of a network's blocks for a while."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def wrapped(
    blocks: Sequence[nn.Module], wrap: Callable[[int, Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """Each block's `forward` becomes `wrap(its place, its forward)`. Instances are patched, never classes."""
    before = [vars(block).get("forward") for block in blocks]
    try:
        for place, block in enumerate(blocks):
            block.forward = wrap(place, block.forward)
        yield
    finally:
        for block, forward in zip(blocks, before, strict=True):
            vars(block).pop("forward", None)
            if forward is not None:
                block.forward = forward
