"""Noise levels."""

from typing import TypeVar

from torch import Tensor

Level = TypeVar("Level", float, Tensor)


def shifted(level: Level, shift: float) -> Level:
    return shift * level / (1 + (shift - 1) * level)


def sigmas(steps: int, shift: float) -> list[float]:
    """From 1 down to 0, one more than `steps`. ComfyUI's `simple` schedule, without its rounding to 1000 levels."""
    return [shifted(1 - step / steps, shift) for step in range(steps + 1)]
