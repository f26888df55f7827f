"""A Gaussian process for the path that the clean estimate takes through a run.

Time is minus the log of the ratio of noise to signal. The estimate moves at a velocity that forgets its direction
(an integrated Ornstein-Uhlenbeck process), slows as the noise fades, and jumps when the sampler adds noise.
The constants were fitted on the toy models and six pictures of google/ddpm-cifar10-32.
"""

from collections.abc import Collection

import numpy as np

from .response import Response

_NOISIEST = 30
"""The ratio of noise to signal levels off here, as a flow model starts with no signal at all."""
_SLOWS_BELOW = 2.5
_SLOWING = 0.7
_MEMORIES = (0.1, 0.6, 2.5)
"""The time in which the velocity forgets its direction is one of these."""
_ROUGHNESS = 0.002
_JUMPINESS = 1.5
"""The variance that fresh noise adds to the estimate, for noise as large as the latent's own."""
_LEAST_DRIFT = 0.2
"""Of the velocity. The rest gives way to jumps as the sampler renews more of the noise."""
_BREAK = 1.0
"""The variance of a change of prompt."""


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
        rank = np.argsort(order)
        summed = rank[:, None] >= rank
        apart = abs(middles[:, None] - middles)
        self.covariances = [
            summed @ (np.outer(drifts, drifts) * np.exp(-apart / memory) + np.diag(jumps)) @ summed.T
            for memory in _MEMORIES
        ]
        """Of the estimates at any two calls, for each memory."""
        self.shifts = self.units[:, None] * response.weights[:-1].sum(axis=2)
        """[call, earlier call]: how an error in an earlier estimate moves this call's latent, in its own units."""
