"""What the forecast puts in place of a skipped step, and how it makes amends at the next computed one.

A skipped step's velocity is extrapolated over the noise level from the last two computed ones. When the next is
computed, the skipped ones can be interpolated instead, which is far closer; the difference that this would have made
to the latent is added to that step's velocity.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

DAMPING = 0.25
HISTORY = 3


def foresight(known: Sequence[float], sigmas: np.ndarray) -> np.ndarray:
    """Weights [sigmas, known] of the computed velocities in each forecast. The slope fades over a long gap."""
    weights = np.zeros((len(sigmas), len(known)))
    weights[:, -1] = 1
    if len(known) > 1:
        reach = (known[-1] - sigmas) / (known[-2] - known[-1])
        reach = reach / (1 + DAMPING * reach)
        weights[:, -1] += reach
        weights[:, -2] -= reach
    return weights


def hindsight(known: Sequence[float], sigmas: np.ndarray) -> np.ndarray:
    """Weights [sigmas, known] that interpolate between the last two computed velocities."""
    weights = np.zeros((len(sigmas), len(known)))
    weights[:, -1] = (known[-2] - sigmas) / (known[-2] - known[-1])
    weights[:, -2] = 1 - weights[:, -1]
    return weights


class Forecaster:
    """For one set of conditionings. Holds three latents per guidance branch."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = np.array(sigmas)
        self._history: deque[tuple[int, list[Tensor]]] = deque(maxlen=HISTORY)
        self._forecast: list[int] = []

    def last_step(self, x: Tensor) -> int:
        """The last computed step, or -1 if there is none of this shape."""
        if self._history and self._history[-1][1][0].shape != x.shape:
            self._history.clear()
            self._forecast.clear()
        return self._history[-1][0] if self._history else -1

    def predict(self, step: int) -> list[Tensor]:
        self._forecast.append(step)
        return self._mix(foresight(self._known(), self._sigmas[[step]])[0])

    def correct(self, step: int, velocities: list[Tensor]) -> list[Tensor]:
        skipped, self._forecast = np.array(self._forecast, dtype=int), []
        used = foresight(self._known(), self._sigmas[skipped]) if len(skipped) else None
        self._history.append((step, velocities))
        if used is None:
            return velocities
        widths = -np.diff(self._sigmas)
        used = np.pad(used, ((0, 0), (0, 1)))[:, -len(self._history) :]
        weights = widths[skipped] @ (hindsight(self._known(), self._sigmas[skipped]) - used) / widths[step]
        weights[-1] += 1
        return self._mix(weights)

    def _known(self) -> list[float]:
        return [self._sigmas[step] for step, _ in self._history]

    def _mix(self, weights: np.ndarray) -> list[Tensor]:
        mixed = [torch.zeros_like(velocity) for velocity in self._history[-1][1]]
        for weight, (_, velocities) in zip(weights, self._history, strict=True):
            for total, velocity in zip(mixed, velocities, strict=True):
                total.add_(velocity, alpha=float(weight))
        return mixed
