"""Which steps the forecast computes: those that leave the least error in the final latent, by dynamic programming."""

import math
from collections.abc import Sequence

import numpy as np

from .calibration import Calibration
from .forecast import reach

_PRESETS = {"quality": 1.45, "balanced": 1.06, "fast": 0.75}
_MAX_GAP = 24
"""Bounds the search. Schedules that need longer gaps are planned on every nth step."""


def preset_budget(preset: str, steps: int) -> int:
    """Long schedules have more to spare: `balanced` computes 10 of 20 steps, and 20 of 50."""
    return min(steps, round(_PRESETS[preset] * steps**0.75))


def plan(calibration: Calibration, sigmas: Sequence[float], budget: int) -> list[bool]:
    steps = len(sigmas) - 1
    stride = math.ceil(3 * steps / (budget * _MAX_GAP))
    levels = np.array([*sigmas[:-1:stride], sigmas[-1]])
    longest = min(len(levels) - 1, math.ceil(3 * (len(levels) - 1) / budget))
    chosen = _cheapest(_gap_errors(calibration.velocities_at(levels.tolist()), levels, longest), budget)
    return [step % stride == 0 and step // stride in chosen for step in range(steps)]


def _gap_errors(velocities: np.ndarray, sigmas: np.ndarray, longest: int) -> np.ndarray:
    """[step, gap before it - 1, gap after it - 1]: how far the latent drifts while the gap after is forecast."""
    steps = len(velocities)
    widths = -np.diff(sigmas)
    # One run can be lucky where the next is not, so no stretch is trusted to bend less than the typical one.
    bend = np.median(np.linalg.norm(np.diff(velocities, 2, axis=0), axis=1)) if steps > 2 else 0.0
    errors = np.full((steps, longest, longest), np.inf)
    for step in range(steps):
        skipped = np.arange(step + 1, min(steps, step + longest))
        earlier = step - 1 - np.arange(min(step, longest)) if step else np.array([0])
        trend = (
            np.cumsum(widths[skipped] * reach(sigmas[earlier, None], sigmas[step], sigmas[skipped]), axis=1)
            if step
            else 0
        )
        missed = np.cumsum(widths[skipped, None] * (velocities[skipped] - velocities[step]), axis=0)
        drift = np.atleast_2d(trend)[..., None] * (velocities[step] - velocities[earlier])[:, None] - missed
        doubt = bend * np.cumsum(widths[skipped] * (skipped - step) * (skipped - earlier[:, None]) / 2, axis=1)
        errors[step, : len(earlier), 0] = 0
        errors[step, : len(earlier), 1 : len(skipped) + 1] = np.hypot(np.linalg.norm(drift, axis=-1), doubt)
    return errors


def _cheapest(errors: np.ndarray, budget: int) -> set[int]:
    """The path of `budget` gaps from the first step to just past the last whose errors add up to the least."""
    steps, longest = errors.shape[:2]
    totals = np.full((steps + 1, longest), np.inf)
    totals[0, 0] = 0
    choices = []
    for _ in range(min(budget, steps)):
        options = totals[:steps, :, None] + errors
        choices.append(options.argmin(axis=1))
        best = options.min(axis=1)
        totals = np.full_like(totals, np.inf)
        for gap in range(1, longest + 1):
            totals[gap:, gap - 1] = best[: steps + 1 - gap, gap - 1]
    step = steps
    gap = int(totals[steps].argmin())
    chosen = set()
    for choice in reversed(choices):
        step -= gap + 1
        gap = int(choice[step, gap])
        chosen.add(step)
    return chosen
