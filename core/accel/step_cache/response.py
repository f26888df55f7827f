"""How a sampler's latent responds to the model's estimates, measured by running it on a tiny latent.

Almost every sampler adds up its start, the estimates and its own noise, with weights that follow from the schedule.
With those weights, a skipped estimate can be put right after the sampler has used it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...errors import brief

Denoise = Callable[[Tensor, float], Tensor]
"""From a latent and its noise level to the estimates of the clean latent that the sampler reads, stacked.

The first is the guided one. CFG++ samplers also read the negative prompt's.
"""
Sampler = Callable[[Denoise, Tensor, Sequence[float]], Tensor]

MOST_CALLS = 500
_MOST_ESTIMATES = 2
_WIDTH = 2048
_IMPULSE = 1000.0
"""Far above the sampler's own noise, so that little is lost in subtracting that."""
_TOLERANCE = 1e-3
_LEAST_WEIGHT = 0.02


class UnfitSamplerError(Exception):
    """Its message says why the sampler has no linear response."""


@dataclass(frozen=True)
class Response:
    levels: np.ndarray
    """The noise level of each model call."""
    weights: np.ndarray
    """[call, earlier call, estimate]: that estimate's weight in this call's latent. One more row is the result's."""
    carried: np.ndarray
    """The share of the previous call's latent that is in this one's."""
    fresh: np.ndarray
    """The deviation of the noise that the sampler adds before each call."""

    @property
    def calls(self) -> int:
        return len(self.levels)

    @property
    def multistep(self) -> bool:
        """Whether a step reads estimates from before the last one."""
        weights = self.weights[:-1].sum(axis=2)
        direct = weights[1:] - self.carried[1:, None] * weights[:-1]
        return bool(abs(np.tril(direct, -1)).max() > _LEAST_WEIGHT)


def measure(sampler: Sampler, sigmas: Sequence[float]) -> Response:
    """Each estimate is an impulse in an element of its own. A run on a mixture of them checks the weights."""
    generator = torch.Generator().manual_seed(0)
    start = sigmas[0] * torch.randn(_WIDTH, generator=generator)
    levels, quiet = _trace(sampler, sigmas, start, lambda call: torch.zeros(_MOST_ESTIMATES, _WIDTH))
    count = len(levels) * _MOST_ESTIMATES
    impulses = _IMPULSE * torch.eye(count, _WIDTH).view(len(levels), _MOST_ESTIMATES, _WIDTH)
    mixture = torch.randn(impulses.shape, generator=generator)

    def moved_by(estimates: Tensor) -> np.ndarray:
        seen, latents = _trace(sampler, sigmas, start, lambda call: estimates[call % len(levels)])
        if seen != levels:
            raise UnfitSamplerError("this sampler chooses its own steps")
        return latents - quiet

    weights = moved_by(impulses)[:, :count] / _IMPULSE
    expected = weights @ mixture.flatten(0, 1).double().numpy()
    if not np.linalg.norm(moved_by(mixture) - expected) < _TOLERANCE * np.linalg.norm(expected):
        raise UnfitSamplerError("this sampler does more with the model's estimates than add them up")
    weights = weights.reshape(len(quiet), len(levels), _MOST_ESTIMATES)
    before, after = quiet[:-2], quiet[1:-1]
    carried = (after * before).sum(axis=1) / np.square(before).sum(axis=1).clip(1e-30)
    fresh = (after - carried[:, None] * before).std(axis=1)
    fresh[fresh < _TOLERANCE * np.array(levels[1:])] = 0
    read = _MOST_ESTIMATES if abs(weights[..., 1:]).max() > _TOLERANCE else 1
    return Response(np.array(levels), weights[..., :read], np.r_[0, carried], np.r_[0, fresh])


def _trace(
    sampler: Sampler, sigmas: Sequence[float], start: Tensor, estimates: Callable[[int], Tensor]
) -> tuple[list[float], np.ndarray]:
    """The level and latent of each call, and then the result. The sampler draws the same noise every time."""
    levels: list[float] = []
    latents = []

    def denoise(x: Tensor, level: float) -> Tensor:
        if len(levels) == MOST_CALLS:
            raise UnfitSamplerError(f"this sampler calls the model more than {MOST_CALLS} times")
        levels.append(level)
        latents.append(x.reshape(_WIDTH).clone())
        return estimates(len(levels) - 1).reshape(-1, *x.shape).clone()

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        try:
            latents.append(sampler(denoise, start.view(1, 1, 32, -1).clone(), sigmas).reshape(_WIDTH))
        except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
            raise UnfitSamplerError(f"this sampler does not run on a trial latent ({brief(e)})") from e
    if len(levels) < 2 or min(levels) <= 0:
        raise UnfitSamplerError("this sampler does not call the model at each noise level")
    return levels, torch.stack(latents).double().numpy()
