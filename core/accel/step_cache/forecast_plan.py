"""Which steps the forecast computes."""

from collections.abc import Sequence

import numpy as np

_PRESETS = {"quality": 1.45, "balanced": 1.06, "fast": 0.75}


def preset_budget(preset: str, steps: int) -> int:
    """Long schedules have more to spare: `balanced` computes 10 of 20 steps, and 20 of 50."""
    return min(steps, round(_PRESETS[preset] * steps**0.75))


def plan(gram: np.ndarray, sigmas: Sequence[float], budget: int) -> list[bool]:
    raise NotImplementedError
