"""A Gaussian process for the path that the clean estimate takes through a run. It holds weights, never tensors.

Time is minus the log of the ratio of noise to signal. The estimate moves at a velocity that forgets its direction
(an integrated Ornstein-Uhlenbeck process), slows as the noise fades, and jumps when the sampler adds noise.
The constants were fitted on the toy models and six pictures of google/ddpm-cifar10-32.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .response import Response

_NOISIEST = 60
"""The ratio of noise to signal levels off here, as a flow model starts with no signal at all."""
_SLOWS_BELOW = 2.5
_SLOWING = 0.7
_MEMORY = 1.4
"""The time in which the velocity forgets its direction."""
_ROUGHNESS = 0.002
_JUMPINESS = 1.5
"""The variance that fresh noise adds to the estimate, for noise as large as the latent's own."""
_LEAST_DRIFT = 0.2
"""Of the velocity. The rest gives way to jumps as the sampler renews more of the noise."""
_LINEAR_UP_TO = 0.12
"""The model's estimate follows a small error in its latent, and hardly a large one.

It follows by half where the forecast missed by this share of the estimate.
"""
_BREAK = 1.0
"""The variance of a change of prompt."""
_UNSEEN = 1e-5
"""The variance that is granted to each computed estimate, which keeps near ones from being set against each other."""


@dataclass(frozen=True)
class Belief:
    weights: np.ndarray
    """[call, computed call]: the likeliest estimate at every call, as a sum over what was observed."""
    doubts: np.ndarray
    """The deviation that is left at every call."""


class EstimatePath:
    """Estimates are counted from the first, which is always computed."""

    def __init__(self, response: Response, flow: bool, breaks: Collection[int] = ()) -> None:
        """`breaks` are the calls at which the conditioning changes."""
        levels = response.levels
        self.signal = (1 - levels).clip(0) if flow else np.ones_like(levels)
        self.ratios = 1 / (self.signal / levels + 1 / _NOISIEST)
        """Of noise to signal."""
        self.units = self.ratios / levels
        """Turn a change of the latent into the units of the estimate."""
        self.times = -np.log(self.ratios)
        order = np.argsort(self.times, kind="stable")  # Some samplers look ahead, and come back.
        self.spans = np.empty_like(levels)
        """The time since the call before."""
        self.spans[order] = np.diff(self.times[order], prepend=self.times.min())
        middles = self.times - self.spans / 2
        self.speeds = (1 + (_SLOWS_BELOW * np.exp(middles)) ** 2) ** (-_SLOWING / 2)
        added = (response.fresh / levels) ** 2
        renewed = (added / -np.expm1(-2 * self.spans).clip(max=-1e-9)).clip(max=1)
        self.renewal = float(renewed[1:].mean())
        """0 for a sampler that adds no noise, and 1 for an ancestral one."""
        drifts = self.speeds * self.spans * (1 - renewed).clip(_LEAST_DRIFT)
        jumps = self.speeds**2 * (_ROUGHNESS * self.spans.clip(self.spans.mean() / 4) + _JUMPINESS * added)
        jumps[0] = 0
        jumps[list(breaks)] += _BREAK
        moves = np.outer(drifts, drifts) * np.exp(-abs(middles[:, None] - middles) / _MEMORY) + np.diag(jumps)
        rank = np.argsort(order)
        summed = rank[:, None] >= rank
        self._covariance = summed @ moves @ summed.T
        self._weights = response.weights[:-1].sum(axis=2)
        self._observed = np.eye(response.calls)
        """What each computed call tells of the path, once the feedback of the path that was assumed is taken off."""

    def feedback(self, call: int, miss: float) -> np.ndarray:
        """How an error in each earlier estimate shows in this computed one, by way of the latent. `given` uses it."""
        weights = self.units[call] * self._weights[call] / (1 + (miss / _LINEAR_UP_TO) ** 2)
        self._observed[call] -= weights
        return weights

    def given(self, computed: Sequence[int]) -> Belief:
        """`computed` leaves out the first call."""
        rows = self._observed[list(computed)]
        shared = rows @ self._covariance
        weights = np.linalg.solve(shared @ rows.T + np.diag(_UNSEEN * self.speeds[list(computed)] ** 2), shared).T
        return Belief(weights, np.sqrt((self._covariance.diagonal() - (weights * shared.T).sum(axis=1)).clip(1e-30)))
