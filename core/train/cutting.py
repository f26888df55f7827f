"""Drawing only those values of a distribution that fall in a range, as drawing again would, however rare they are.

A value is a monotone function of a uniform or normal variable. So the range is an interval of that variable, and
the inverse of its distribution function draws from there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_FARTHEST = 37.0
"""In deviations. Beyond it a normal variable's tail is too small for a float64."""
_GRID = 1025
_REFINEMENTS = 4


@dataclass(frozen=True)
class Interval:
    """Of a variable that is standard normal, or else uniform in 0..1."""

    normal: bool
    first: float
    last: float

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """In float64."""
        shares = torch.rand(count, generator=generator, dtype=torch.float64)
        if not self.normal:
            return self.first + shares * (self.last - self.first)
        side = -1 if self.first > 0 else 1  # Probabilities near 0 keep their digits, and those near 1 don't.
        start, end = (math.erfc(-side * edge / math.sqrt(2)) / 2 for edge in (self.first, self.last))
        return (side * torch.special.ndtri(start + shares * (end - start))).clamp(self.first, self.last)


def preimage(function: Callable[[Tensor], Tensor], normal: bool, low: float, high: float) -> Interval | None:
    """Where the variable makes a monotone `function` lie from `low` to `high`. None if that is nowhere."""
    ends = (-_FARTHEST, _FARTHEST) if normal else (0.0, 1.0)
    at_ends = function(torch.tensor(ends, dtype=torch.float64)).tolist()
    if max(at_ends) <= low or min(at_ends) >= high:
        return None
    bottom, top = ends if at_ends[0] < at_ends[1] else ends[::-1]
    first, last = sorted(
        (
            bottom if low <= min(at_ends) else _crossing(function, low, bottom, top),
            top if high >= max(at_ends) else _crossing(function, high, bottom, top),
        )
    )
    return Interval(normal, first, last)


def _crossing(function: Callable[[Tensor], Tensor], value: float, below: float, above: float) -> float:
    for _ in range(_REFINEMENTS):
        grid = torch.linspace(below, above, _GRID, dtype=torch.float64)
        place = min(max(int((function(grid) < value).sum()), 1), _GRID - 1)
        below, above = grid[place - 1 : place + 1].tolist()
    return above
