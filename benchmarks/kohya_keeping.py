"""What our blocks keep for the backward pass: noted at full depth, and imposed on a model of few blocks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from framekiln.core.accel import recompute
from framekiln.core.accel.kept_outputs import Keep


@contextmanager
def noting_levels() -> Iterator[list[Keep]]:
    """The list holds the latest plan."""
    levels: list[Keep] = []
    fill = recompute.fill

    def noting(*arguments: Any) -> dict[nn.Module, Keep]:
        plan = fill(*arguments)
        levels[:] = plan.values()
        return plan

    with patch.object(recompute, "fill", noting):
        yield levels


def thinned(levels: Sequence[Keep], count: int) -> list[Keep]:
    """Each of `count` blocks stands for an equal share of the levels, and gets the least of them."""
    return [sorted(levels)[place * len(levels) // count] for place in range(count)]


def keeping(levels: Sequence[Keep]) -> AbstractContextManager[object]:
    """Whatever the room. A level that the run has given up becomes the next lower that it has."""

    def fill(blocks: Sequence[nn.Module], costs: Mapping[Keep, object], room: int) -> dict[nn.Module, Keep]:
        offered = (Keep.INPUTS, *costs)
        lowered = (max(keep for keep in offered if keep <= level) for level in levels)
        return dict(zip(blocks, lowered, strict=True))

    return patch.object(recompute, "fill", fill)
