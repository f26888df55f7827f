"""What the forecast puts in place of a skipped step, and how it makes amends at the next computed one.

A skipped step's velocity is extrapolated over the noise level from the last two computed ones. Once the next is
computed, the skipped ones can be interpolated instead, which is closer. The difference that this would have made to
the latent goes into that step's velocity.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .calibration import polynomial_weights

DAMPING = 0.6
"""A forecast never adds the last computed change more than 1 / DAMPING times."""
AMENDS = 0.5
"""The share of the correction that is made. All of it overshoots on short schedules, as the model corrects some."""


def reach(before: np.ndarray, last: float, sigmas: np.ndarray) -> np.ndarray:
    """How many times the last computed change is added again at each of `sigmas`. It levels off over a long gap."""
    straight = (last - sigmas) / (before - last)
    return straight / (1 + DAMPING * straight)


class _Computed(NamedTuple):
    step: int
    x: Tensor
    velocities: list[Tensor]


class Forecaster:
    """For one set of conditionings. Holds three steps' latents and velocities."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = np.array(sigmas)
        self._history: deque[_Computed] = deque(maxlen=3)
        self._pending: list[int] = []

    def last_step(self, x: Tensor) -> int:
        """The last computed step, or -1 if there is none of this shape."""
        if self._history and self._history[-1].x.shape != x.shape:
            self._history.clear()
            self._pending.clear()
        return self._history[-1].step if self._history else -1

    def predict(self, step: int) -> list[Tensor]:
        self._pending.append(step)
        return self._mix(self._foresight([step])[0])

    def hold(self, step: int, x: Tensor) -> list[Tensor]:
        """Aim at the last clean estimate. After fresh noise the velocity has jumped, and has no trend to follow."""
        last = self._history[-1]
        return [(x - last.x + float(self._sigmas[last.step]) * v) / float(self._sigmas[step]) for v in last.velocities]

    def correct(self, step: int, x: Tensor, velocities: list[Tensor]) -> list[Tensor]:
        skipped = self._pending
        self._pending = []
        used = np.pad(self._foresight(skipped), ((0, 0), (0, 1))) if skipped else None
        self._history.append(_Computed(step, x.clone(), velocities))
        if used is None:
            return velocities
        widths = -np.diff(self._sigmas)
        sigma = float(self._sigmas[step])
        better = polynomial_weights(self._sigmas[[entry.step for entry in self._history]], self._sigmas[skipped])
        shifts = self._mix(AMENDS * widths[skipped] @ (used[:, -len(self._history) :] - better))
        # The latent should have been `shift` away. From there the same clean estimate means another velocity.
        moved = [velocity + shift / sigma for velocity, shift in zip(velocities, shifts, strict=True)]
        self._history[-1] = self._history[-1]._replace(velocities=moved)
        return [velocity - shift / float(widths[step]) for velocity, shift in zip(moved, shifts, strict=True)]

    def _foresight(self, steps: list[int]) -> np.ndarray:
        """Weights [steps, history]."""
        known = self._sigmas[[entry.step for entry in self._history]]
        weights = np.zeros((len(steps), len(known)))
        if len(known) > 1:
            weights[:, -2] = -reach(known[-2], known[-1], self._sigmas[steps])
        weights[:, -1] = 1 - weights.sum(axis=1)
        return weights

    def _mix(self, weights: np.ndarray) -> list[Tensor]:
        mixed = [velocity.new_zeros(velocity.shape) for velocity in self._history[-1].velocities]
        for weight, entry in zip(weights, self._history, strict=True):
            for total, velocity in zip(mixed, entry.velocities, strict=True):
                total.add_(velocity, alpha=float(weight))
        return mixed
