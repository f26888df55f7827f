"""Finding a network's repeated blocks, and standing in for their `forward` for a while."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


def blocks_of(net: nn.Module) -> list[nn.Module]:
    """The list that holds the most layers."""
    lists = [module for module in net.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda blocks: (len(list(blocks.modules())), len(blocks)), default=()))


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
