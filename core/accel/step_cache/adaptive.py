"""The adaptive method: it stands between a sampler and the guided model, and needs no profile.

The sampler is given the likeliest estimate at every call. Each computed call revises the skipped ones before it, and
the sampler's response says where that would have left the latent. The model is asked about that latent, and the
result is moved there at the end. So no sampler goes on from a forecast once something better is known.
"""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from .belief import Belief
from .fresh_noise import NoiseForecast
from .pace import Pace
from .path import EstimatePath
from .response import Response

_SAME_LEVEL = 1e-3
_SAMPLED_VALUES = 16_384
_WIDEST_GAP = 0.7
_WIDEST_GAP_PUSHED_BACK = 0.5
"""Mean gaps, in the log of the ratio of noise to signal, beyond which fewer steps were measured to come level."""
_MULTISTEP_GAP = 2 / 3
"""Of those, as a multistep sampler does better on fewer steps."""


class AdaptiveRun:
    """It keeps one latent per computed call, in RAM, and nothing on the device."""

    def __init__(
        self,
        response: Response,
        budget: int,
        flow: bool,
        breaks: Collection[int] = (),
        streams: Sequence[Sequence[int]] = (),
        mask: Tensor | None = None,
    ) -> None:
        """`budget` counts calls. `streams` are the shapes packed into a latent. Where `mask` is 0, it is kept."""
        self.response = response
        self.path = EstimatePath(response, flow, breaks)
        self.computed: list[int] = []
        self.strayed = False
        """Whether the sampler left the calls of its trial, or the model gave NaN. All later calls are computed."""
        self._pace = Pace(self.path, budget, breaks)
        self._streams = streams
        self._mask = 1.0 if mask is None else mask.float().cpu()
        self._rows = max(budget - 1, len(breaks))
        self._call = 0
        self._due: int | None = 0
        self._belief = Belief(self.path)
        self._given = np.zeros((response.calls, self._rows))
        """The weights of what the sampler was given."""
        self._observed = self._base = self._latest = self._previous = torch.empty(0)
        """`_base` is the first estimate with the forecast effect of all fresh noise. The path is counted from it."""
        self._forecasts: list[NoiseForecast] = []
        self._samples: list[list[Tensor]] = []

    def estimate(self, x: Tensor, level: float, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """For the sampler's next call. `compute` gives the stacked estimates for a latent."""
        call = self._call
        self._call += 1
        levels = self.response.levels
        self.strayed |= call >= len(levels) or not math.isclose(level, levels[call], rel_tol=_SAME_LEVEL)
        self.strayed |= call > 0 and x.shape != self._base.shape[1:]
        if self.strayed:
            self.computed.append(call)
            return compute(x)
        if self.response.fresh[call]:
            self._follow_noise(call, x)
        if call == self._due:
            found = compute(x + self._correction(call).to(x) if call else x)
            if not found.isfinite().all():  # The sampler is given it as it is, and ends as it would without a cache.
                self.strayed = True
                self.computed.append(call)
                return found
            self._learn(call, found.float().cpu()[: self.response.weights.shape[2]])
        weights = self._belief.weights[call]
        self._given[call, : len(weights)] = weights
        estimates = self._base + self._sum(weights)
        if self._forecasts:
            self._previous = torch.stack([x.float().cpu(), estimates[0]])
        return estimates.to(x)

    def corrected(self, result: Tensor) -> Tensor:
        """The sampler's result, as it would be on the revised estimates."""
        self.strayed |= self._call != self.response.calls
        return result if self.strayed else result + self._correction(self._call).to(result)

    @property
    def too_sparse(self) -> bool:
        """Whether the gaps were so wide that simply taking fewer steps may do as well."""
        widest = _WIDEST_GAP_PUSHED_BACK if self._belief.least_slope < -1.5 else _WIDEST_GAP
        if self.response.multistep:
            widest *= _MULTISTEP_GAP
        return len(self.computed) < self.response.calls and self.path.spans.sum() > widest * len(self.computed)

    def release(self) -> None:
        self._observed = self._base = self._latest = self._previous = torch.empty(0)
        self._forecasts = []

    def _correction(self, call: int) -> Tensor:
        weights = self._belief.weights
        revised = weights[:call] - self._given[:call, : weights.shape[1]]
        return self._sum(revised.T @ self.response.weights[call, :call])

    def _sum(self, weights: np.ndarray) -> Tensor:
        """Over what was observed, and with weights in two axes over the stacked estimates too."""
        return torch.tensordot(torch.tensor(weights).float(), self._observed[: len(weights)], weights.ndim)

    def _learn(self, call: int, found: Tensor) -> None:
        if call == 0:
            self._base = found.clone()
            self._observed = found.new_empty(self._rows, *found.shape)
            if self.response.fresh.any():
                self._forecasts = [NoiseForecast(stream.shape) for stream in self._split(found[0])]
        else:
            self._observe(call, found)
            for forecast, change in zip(self._forecasts, self._split(found[0] - self._latest), strict=False):
                forecast.learn(change, self.path.ratios[call])
        self._latest = found[0].clone()
        self.computed.append(call)
        self._due = self._pace.following(call, len(self.computed))

    def _observe(self, call: int, found: Tensor) -> None:
        weights, moved = self._belief.weights, found - self._base
        missed = self._split((moved - self._sum(weights[call]))[0])
        misses = np.array([stream.norm().item() for stream in missed])
        sizes = np.array([stream.norm().item() for stream in self._split(found[0])])
        self._pace.note(call, misses / self._belief.doubts[call])
        self._observed[weights.shape[1]] = moved
        self._samples.append([stream.flatten()[_picks(stream.numel())].double() for stream in self._split(moved[0])])
        samples = [torch.stack(stream).numpy() for stream in zip(*self._samples, strict=True)]
        self._belief.add(call, (misses / sizes.clip(1e-30)).max(), samples)

    def _follow_noise(self, call: int, x: Tensor) -> None:
        path, carried = self.path, self.response.carried[call]
        before, aim = self._previous
        noise = x.float().cpu() - carried * before - (path.signal[call] - carried * path.signal[call - 1]) * aim
        streams = self._split(noise * path.units[call] * self._mask)
        effects = [own.effect(stream, path.ratios[call]) for own, stream in zip(self._forecasts, streams, strict=True)]
        self._base += torch.cat([effect.flatten(1) for effect in effects], dim=1).view(x.shape) * self._mask

    def _split(self, latent: Tensor) -> list[Tensor]:
        shapes = [shape[1:] for shape in self._streams or [latent.shape]]
        parts = latent.flatten(1).split([math.prod(shape) for shape in shapes], dim=1)
        return [part.reshape(len(latent), *shape) for part, shape in zip(parts, shapes, strict=True)]


def _picks(count: int) -> Tensor:
    """The same sample of a stream's values at every call."""
    if count <= _SAMPLED_VALUES:
        return torch.arange(count)
    return torch.randint(count, (_SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
