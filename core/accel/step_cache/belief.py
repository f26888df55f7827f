"""What the computed calls say of the path. It is held as weights on them, so it costs nothing at any latent size.

A call is computed on a latent that rests on forecasts, and the model's estimate follows that latent's error by some
slope. An unguided model's is near 1. Guidance pushes back, with a slope far below 0, and a forecast that ignores that
swings ever wider. So the slope and the path's memory are chosen anew at each call, as those that predict best.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .path import EstimatePath

_SLOPES = (1, 0.5, 0, -1, -2, -4, -8)
_REVISED = 3
"""The slope is chosen for so many of the last calls. Earlier ones keep theirs."""
_SHARPNESS = 3
"""How strongly a blend prefers what predicted better."""
_FADING = 0.3
"""The weight of each prediction against that of the next."""
_LINEAR_UP_TO = 0.12
"""A positive slope halves where the forecast missed by this share of the estimate."""
_UNSEEN = 1e-5
"""The variance that is granted to each computed estimate, which keeps near ones from being set against each other."""


class _Fit(NamedTuple):
    slopes: np.ndarray
    covariance: np.ndarray
    shared: np.ndarray
    """[computed call, call]: the covariance of each whitened surprise with the path."""
    surprises: np.ndarray
    """[computed call, computed call]: each whitened surprise, as a sum over what was computed."""
    expected: np.ndarray
    """The deviation of each surprise."""


class Belief:
    """The first call is left out of the computed ones, as the path is counted from it."""

    def __init__(self, path: EstimatePath) -> None:
        self._path = path
        self._calls: list[int] = []
        self._slopes = np.zeros(0)
        self._trust = np.zeros(0)
        self._assumed = np.zeros((0, 0))
        """[computed call, computed call]: the shift of the latent that each was computed on."""
        self.weights = np.zeros((len(path.times), 0))
        """[call, computed call]: the likeliest estimate at every call."""
        self.doubts = np.sqrt(path.covariances[-1].diagonal())
        """The deviation that is left at every call."""

    @property
    def least_slope(self) -> float:
        return float(self._slopes.min(initial=1))

    def add(self, call: int, miss: float, samples: Sequence[np.ndarray]) -> None:
        """`miss` is the forecast's relative error. `samples` has, for each stream, values of all computed calls."""
        self._calls.append(call)
        self._slopes = np.r_[self._slopes, 0]
        self._trust = np.r_[self._trust, 1 / (1 + (miss / _LINEAR_UP_TO) ** 2)]
        self._assumed = np.pad(np.vstack([self._assumed, self._path.shifts[call] @ self.weights]), ((0, 0), (0, 1)))
        grams = [stream @ stream.T for stream in samples]
        # In the first calls, a path that gathers speed would pass for one that is pushed back.
        slopes = [slope for slope in _SLOPES if slope >= 0 or len(self._calls) > _REVISED]
        fits = [self._fit(*choice) for choice in itertools.product(slopes, self._path.covariances)]
        errors = np.array([np.mean([_error(fit, gram) for gram in grams]) for fit in fits])
        best = fits[errors.argmin()]
        # Under guidance each direction has its own slope, and a blend does better than the best single one.
        shares = (
            np.exp(_SHARPNESS * (errors.min() - errors)) if best.slopes[-1] <= 0 else np.eye(len(fits))[errors.argmin()]
        )
        self._slopes = np.average([fit.slopes for fit in fits], axis=0, weights=shares)
        self.weights = np.average([fit.shared.T @ fit.surprises for fit in fits], axis=0, weights=shares)
        self.doubts = np.sqrt((best.covariance.diagonal() - np.square(best.shared).sum(axis=0)).clip(1e-30))

    def _fit(self, slope: float, covariance: np.ndarray) -> _Fit:
        path, calls = self._path, self._calls
        slopes = self._slopes.copy()
        slopes[-_REVISED:] = slope * self._trust[-_REVISED:] if slope > 0 else slope
        rows = np.eye(len(covariance))[calls] - slopes[:, None] * path.shifts[calls]
        shared = rows @ covariance
        root = np.linalg.cholesky(shared @ rows.T + np.diag(_UNSEEN * path.speeds[calls] ** 2))
        observed = np.eye(len(calls)) - slopes[:, None] * self._assumed
        return _Fit(slopes, covariance, np.linalg.solve(root, shared), np.linalg.solve(root, observed), root.diagonal())


def _error(fit: _Fit, gram: np.ndarray) -> float:
    """Of predicting each call from those before it. As a log, it does not depend on the stream's scale."""
    squares = ((fit.surprises @ gram) * fit.surprises).sum(axis=1) * fit.expected**2
    return float(np.log(squares.clip(1e-30)) @ _FADING ** np.arange(len(squares))[::-1])
