"""What one fully computed run teaches about a model, indexed by noise level so that any schedule can use it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import magcache

_SAMPLED_VALUES = 16_384
MAX_KNOTS = 100
_REACH = 0.02
"""How far, in noise level, a schedule may extend past a calibration's ends."""
_MIN_KNOTS = 8


@dataclass(frozen=True)
class Calibration:
    sigmas: list[float]
    """Falling. One more than the other fields have entries: the level at which the run ended."""
    ratios: list[list[float]] | None = None
    """MagCache's, per branch."""
    gram: list[list[float]] | None = None
    """Inner products of the guided velocities. They give the error of any linear forecast without the velocities."""

    def knots_in(self, sigmas: Sequence[float]) -> int:
        return sum(sigmas[-1] < sigma <= sigmas[0] + _REACH for sigma in self.sigmas[:-1])

    def covers(self, sigmas: Sequence[float]) -> bool:
        spans = sigmas[0] <= self.sigmas[0] + _REACH and sigmas[-1] >= self.sigmas[-1] - _REACH
        return spans and self.knots_in(sigmas) >= min(_MIN_KNOTS, (len(sigmas) - 1) // 4)

    def ratios_at(self, sigmas: Sequence[float]) -> list[list[float]]:
        """Ratios compound, so it is the log of their running product that is interpolated."""
        assert self.ratios
        knots = -np.array(self.sigmas[:-1])
        levels = -np.array(sigmas[:-1])
        # Past the last knot the curve keeps its slope. Held flat, it would call the most changeable steps safe to skip.
        curves = [np.cumsum(np.log(branch)) for branch in self.ratios]
        beyond = np.clip(levels - knots[-1], 0, None) / (knots[-1] - knots[-2])
        moved = [np.interp(levels, knots, curve) + beyond * (curve[-1] - curve[-2]) for curve in curves]
        return [np.exp(np.diff(curve, prepend=curve[0])).tolist() for curve in moved]

    def velocities_at(self, sigmas: Sequence[float]) -> np.ndarray:
        """Stand-ins [steps, n] that lie as far apart as the real velocities do, on parabolas between the knots."""
        values, vectors = np.linalg.eigh(np.array(self.gram))
        knots = np.array(self.sigmas[:-1])
        points = vectors * np.sqrt(values.clip(0))
        nearest = [np.argsort(abs(knots - sigma))[:3] for sigma in sigmas[:-1]]
        return np.concatenate(
            [
                polynomial_weights(knots[near], np.array([s])) @ points[near]
                for near, s in zip(nearest, sigmas, strict=False)
            ]
        )


def polynomial_weights(knots: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Lagrange's: [places, knots]."""
    columns = [
        np.prod([(places - other) / (knot - other) for other in knots if other != knot], axis=0) for knot in knots
    ]
    return np.stack(columns, axis=1)


class Recorder:
    """Holds a fixed sample of each velocity and one norm per token, so its cost doesn't grow with a clip's size."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = list(sigmas)
        self._samples: dict[int, tuple[Tensor, Tensor]] = {}
        self._picks: Tensor | None = None
        self._norms: dict[Hashable, tuple[int, Tensor]] = {}
        self._ratios: dict[Hashable, list[float]] = defaultdict(lambda: [1.0])

    def velocity(self, step: int, x: Tensor, velocity: Tensor) -> None:
        if self._picks is None:
            generator = torch.Generator().manual_seed(0)
            count = velocity.numel()
            every = count <= _SAMPLED_VALUES
            self._picks = (
                torch.arange(count) if every else torch.randint(count, (_SAMPLED_VALUES,), generator=generator)
            )
        picks = self._picks.to(x.device)
        self._samples.setdefault(step, (x.flatten()[picks].cpu().double(), velocity.flatten()[picks].cpu().double()))

    def residual(self, step: int, branch: Hashable, residual: Tensor) -> None:
        norms = magcache.token_norms(residual).cpu()
        earlier_step, earlier = self._norms.get(branch, (-2, norms))
        if earlier_step == step - 1 and earlier.shape == norms.shape:
            self._ratios[branch].append(magcache.magnitude_ratio(norms, earlier))
        self._norms[branch] = step, norms

    def _smooth_velocities(self) -> Tensor:
        """Rebuilt from the changes in the clean estimate: the same under Euler, but without a sampler's noise."""
        x, velocities = (
            torch.stack(column) for column in zip(*map(self._samples.get, sorted(self._samples)), strict=True)
        )
        sigmas = torch.tensor(self._sigmas[:-1], dtype=torch.float64)[:, None]
        changes = -(x - sigmas * velocities).diff(dim=0) / sigmas[1:]
        return torch.cat([velocities[:1], changes]).cumsum(dim=0)

    def result(self) -> Calibration | None:
        """None unless something was seen at every step, and all of it was finite."""
        steps = len(self._sigmas) - 1
        kept = list(range(0, steps, math.ceil(steps / MAX_KNOTS)))
        whole = [np.array(branch) for branch in self._ratios.values() if len(branch) == steps]
        products = [np.cumprod(branch)[kept] for branch in whole if np.isfinite(branch).all() and branch.min() > 0]
        ratios = [[1.0, *(product[1:] / product[:-1]).tolist()] for product in products]
        gram = None
        if len(self._samples) == steps:
            velocities = self._smooth_velocities()[kept]
            gram = (velocities @ velocities.T / velocities.shape[1]).tolist() if velocities.isfinite().all() else None
        sigmas = [*(self._sigmas[step] for step in kept), self._sigmas[-1]]
        return Calibration(sigmas, ratios or None, gram) if ratios or gram else None
