"""Spectrum, DPCache, SeaCache and TaylorSeer, written from their papers for a UNet.

Each function gives the network's forward for one run under Euler. The UNet's last block is its last up block, and its
block stack runs from `conv_in` to there. With `on_output`, a method forecasts the network's output instead.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from pretrained_model import Forward, Net
from torch import Tensor

from framekiln.core.patching import patched


class Forecast(Protocol):
    def add(self, step: int, value: Tensor) -> None: ...
    def at(self, step: int) -> Tensor: ...


class Taylor:
    """A series in the step number, from finite differences between computed steps."""

    def __init__(self, order: int) -> None:
        self._order = order
        self._step = 0
        self._derivatives: list[Tensor] = []

    def add(self, step: int, value: Tensor) -> None:
        derivatives = [value]
        for earlier in self._derivatives[: self._order]:
            derivatives.append((derivatives[-1] - earlier) / (step - self._step))
        self._step = step
        self._derivatives = derivatives

    def at(self, step: int) -> Tensor:
        first, *rest = self._derivatives
        return sum((d * (step - self._step) ** n / math.factorial(n) for n, d in enumerate(rest, 1)), first)


class Chebyshev:
    """Spectrum's ridge regression over all computed steps, blended with the line through the last two."""

    def __init__(self, steps: int, degree: int, share: float, ridge: float) -> None:
        self._terms = np.polynomial.chebyshev.chebvander(2 * np.arange(steps) / steps - 1, degree)
        self._share = share
        self._ridge = ridge * np.eye(degree + 1)
        self._seen: dict[int, Tensor] = {}
        self._line = Taylor(1)

    def add(self, step: int, value: Tensor) -> None:
        self._seen[step] = value
        self._line.add(step, value)

    def at(self, step: int) -> Tensor:
        known = self._terms[list(self._seen)]
        weights = self._terms[step] @ np.linalg.solve(known.T @ known + self._ridge, known.T)
        fitted = sum(float(weight) * value for weight, value in zip(weights, self._seen.values(), strict=True))
        return self._share * fitted + (1 - self._share) * self._line.at(step)


def _forecasting(net: Net, computed: Collection[int], forecast: Forecast, on_output: bool) -> Forward:
    steps = itertools.count()

    def forward(x: Tensor, time: float) -> Tensor:
        if (step := next(steps)) in computed:
            forecast.add(step, value := net.plain(x, time) if on_output else net.features(x, time))
        else:
            value = forecast.at(step)
        return value.clone() if on_output else net.from_features(value, x, time)

    return forward


def spectrum(
    net: Net,
    steps: int,
    budget: int,
    first: int = 5,
    degree: int = 4,
    share: float = 1.0,
    ridge: float = 0.1,
    on_output: bool = False,
) -> Forward:
    """arXiv 2603.01623. Its window of 2 grows after each computed step, here by the least that keeps to the budget."""

    def growing(growth: float) -> list[int]:
        later = itertools.accumulate((int(2 + growth * n) for n in range(steps)), initial=first - 1)
        return [*range(first - 1), *(step for step in later if step < steps)]

    growths = [0.75, *np.arange(0, 5, 0.01)]
    computed = next(plan for plan in map(growing, growths) if len(plan) == budget)
    return _forecasting(net, computed, Chebyshev(steps, degree, share, ridge), on_output)


def dpcache(
    net: Net,
    steps: int,
    budget: int,
    calibration: dict[bool, Sequence[Tensor]],
    first: int = 3,
    order: int = 2,
    on_output: bool = False,
) -> Forward:
    """arXiv 2602.22654. `calibration` has each step's values in full runs, by `on_output`."""
    values = calibration[on_output]

    @cache
    def drifts(before: int, step: int) -> list[float]:
        """The summed error, by the number of steps skipped. The gap before `before` is taken to be as long."""
        forecast = Taylor(order)
        for known in sorted({max(0, 2 * before - step), before, step}):
            forecast.add(known, values[known])
        skipped = range(step + 1, min(steps, step + int(0.3 * steps)))
        return [0, *itertools.accumulate((forecast.at(at) - values[at]).abs().mean().item() for at in skipped)]

    @cache
    def cheapest(before: int, step: int, left: int) -> tuple[float, tuple[int, ...]]:
        options: list[tuple[float, tuple[int, ...]]] = [(math.inf, ())]
        for following, drift in enumerate(drifts(before, step), step + 1):
            if following == steps and not left:
                options.append((drift, ()))
            elif following < steps and left:
                cost, rest = cheapest(step, following, left - 1)
                options.append((drift + cost, (following, *rest)))
        return min(options)

    computed = [*range(first), *cheapest(first - 2, first - 1, budget - first)[1]]
    return _forecasting(net, computed, Taylor(order), on_output)


def seacache(net: Net, steps: int, threshold: float, first: int = 1) -> Forward:
    """arXiv 2602.18993. The modulated input is that of the first block, once the timestep has been added."""
    unet, numbers = net.unet, itertools.count()
    block = unet.down_blocks[0].resnets[0]
    change, earlier, residual = 0.0, torch.empty(0), torch.empty(0)

    def forward(x: Tensor, time: float) -> Tensor:
        nonlocal change, earlier, residual
        step = next(numbers)
        scaled, timestep = net.inputs(x, time)
        stem = unet.conv_in(scaled)
        shift = block.time_emb_proj(block.nonlinearity(unet.time_embedding(unet.time_proj(timestep))))
        modulated = block.conv1(block.nonlinearity(block.norm1(stem))) + shift[..., None, None]
        filtered = _without_noise(modulated, net.level(time))
        if step:
            change += ((filtered - earlier).abs().mean() / earlier.abs().mean()).item()
        earlier = filtered
        if step < first or step == steps - 1 or change >= threshold:
            change = 0.0
            residual = net.features(x, time) - stem
        return net.from_features(stem + residual, x, time)

    return forward


def _without_noise(features: Tensor, level: float) -> Tensor:
    """A Wiener filter on each axis, for a spectrum that falls as the frequency squared."""
    power = 1 / (torch.fft.fftfreq(features.shape[-1], device=features.device) ** 2 + 1e-8)
    gain = (1 - level) * power / ((1 - level) ** 2 * power + level**2)
    both = torch.outer(gain, gain)
    return torch.fft.ifft2(torch.fft.fft2(features) * both / both.mean()).real


def taylorseer(net: Net, steps: int, budget: int, first: int = 3, order: int = 1) -> Forward:
    """arXiv 2503.06923. It forecasts what each residual block and attention adds; the shortcuts and resampling run."""
    interval = (steps - first + 1) / (budget - first + 1)
    computed = {*range(first), *(first - 1 + round(interval * n) for n in range(1, budget - first + 1))}
    blocks = {module: Taylor(order) for module in net.unet.modules() if isinstance(module, ResnetBlock2D | Attention)}
    numbers = itertools.count()

    def block_forward(block: Any, real: Callable[..., Tensor], step: int, x: Tensor, *args: Any) -> Tensor:
        shortcut = block.conv_shortcut(x) if getattr(block, "conv_shortcut", None) else x
        if step in computed:
            blocks[block].add(step, real(x, *args) - shortcut)
        return shortcut + blocks[block].at(step)

    def forward(x: Tensor, time: float) -> Tensor:
        step = next(numbers)
        net.calls += step in computed
        with ExitStack() as patches:
            for block in blocks:
                own = partial(block_forward, block, block.forward, step)
                patches.enter_context(patched(block, forward=lambda *args, own=own, **unused: own(*args)))
            return net.from_noise(net.unet(*net.inputs(x, time)).sample, x, time)

    return forward
