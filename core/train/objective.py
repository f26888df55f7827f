"""The loss, its noise levels, and the learning rate over time."""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.batch import Batch
from ..devices import uploaded
from ..errors import KilnError
from ..schedule import shifted
from ..settings.train import TrainSettings
from .adapter.adapter import Adapter
from .cutting import Interval, preimage
from .trainable import PredictionError, TrainingNetwork

_MODE_SCALE = 1.29
_LEAST_SIGMA = 0.001
_FROM_UNIFORM = ("uniform", "sigma", "mode")
"""The other modes start from a normal variable."""


class Noise(NamedTuple):
    """A batch's random numbers. They are drawn on the CPU, so that any device sees the same."""

    levels: Tensor
    values: Tensor
    state: Tensor
    """The generator's, after both."""

    def generator(self) -> torch.Generator:
        """For any further noise. Each one gives the same."""
        return torch.Generator().set_state(self.state)


def draw_noise(batch: Batch, settings: TrainSettings, generator: torch.Generator, tokens: int = 256) -> Noise:
    levels = draw_levels(len(batch.latents), settings, generator, tokens)
    return Noise(levels, torch.randn(batch.latents.shape, generator=generator), generator.get_state())


def draw_levels(count: int, settings: TrainSettings, generator: torch.Generator, tokens: int = 256) -> Tensor:
    """Noise levels in 0..1. `tokens`, per frame, matters to flux_shift alone."""
    if not settings.cuts:
        draw = torch.rand if settings.timestep_sampling in _FROM_UNIFORM else torch.randn
        return _levels(draw(count, generator=generator), settings, tokens)
    levels = _levels(cut_interval(settings, tokens).draw(count, generator), settings, tokens).float()
    # Rounding must not carry a level across the cut, to the other expert's side.
    edges = torch.tensor([settings.cut_below, settings.cut_above]) / 1000
    return levels.clamp(*edges.nextafter(edges.flip(0)))


@lru_cache(maxsize=64)
def cut_interval(settings: TrainSettings, tokens: int = 256) -> Interval:
    normal = settings.timestep_sampling not in _FROM_UNIFORM
    levels = partial(_levels, settings=settings, tokens=tokens)
    if interval := preimage(levels, normal, settings.cut_below / 1000, settings.cut_above / 1000):
        return interval
    raise KilnError(
        f"{settings.timestep_sampling} never draws a timestep from {settings.cut_below} to {settings.cut_above}: "
        "raise timestep_scale, or choose uniform."
    )


def in_range(share: float, settings: TrainSettings) -> float:
    """The noise level that lies this far through the range that is left by the cut."""
    low, high = settings.cut_below / 1000, settings.cut_above / 1000
    return low + share * (high - low)


def _levels(variable: Tensor, settings: TrainSettings, tokens: int) -> Tensor:
    """By the modes of kohya's trainers. Each is monotone in the random variable."""
    mode, mean, scale = settings.timestep_sampling, settings.timestep_mean, settings.timestep_scale
    levels = variable
    if mode == "mode":
        levels = levels + (scale or _MODE_SCALE) * ((levels * math.pi / 2).cos().square() - 1 + levels)
    elif mode not in _FROM_UNIFORM:
        normal = variable * (scale or 1.0) + mean
        levels = (normal * {"logit_normal": -1, "logsnr": -0.5}.get(mode, 1)).sigmoid()
    if mode == "flux_shift":
        levels = shifted(levels, math.exp(0.5 + (1.15 - 0.5) * (tokens - 256) / (4096 - 256)))
    elif mode not in ("uniform", "sigmoid", "logsnr"):
        levels = shifted(levels.clamp(0, 1), settings.timestep_shift or 1.0)
    low, high = settings.min_timestep / 1000, settings.max_timestep / 1000
    return levels * (high - low) + low


def loss_weights(sigmas: Tensor, weighting: str) -> Tensor:
    if weighting == "sigma_sqrt":
        return sigmas.clamp_min(_LEAST_SIGMA) ** -2
    if weighting == "cosmap":
        return 2 / (math.pi * (1 - 2 * sigmas + 2 * sigmas.square()))
    return torch.ones_like(sigmas)


def training_loss(
    network: TrainingNetwork,
    batch: Batch,
    levels: Tensor,
    generator: torch.Generator,
    weighting: str = "none",
    noise: Tensor | None = None,
) -> Tensor:
    """Weighted mean squared error, in fp32. `generator` draws the noise, unless that is given."""
    return loss_and_rows(network, batch, levels, generator, weighting, noise)[0]


def loss_and_rows(
    network: TrainingNetwork,
    batch: Batch,
    levels: Tensor,
    generator: torch.Generator,
    weighting: str,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`training_loss`, and each row's own: with no gradient, no sound and no weighting by noise level."""
    noise = torch.randn(batch.latents.shape, generator=generator) if noise is None else noise
    up = partial(uploaded, device=network.device)
    error = network.prediction_error(up(batch.latents), up(noise), levels, batch.conditions, generator)
    weights = up(batch.weights)
    rows = (error.picture.detach().square() * weights).flatten(1).mean(dim=1)
    return _mean_square(error, loss_weights(up(levels), weighting), weights), rows


def preservation_loss(
    network: TrainingNetwork,
    adapter: Adapter,
    batch: Batch,
    levels: Tensor,
    generator: torch.Generator,
    weighting: str = "none",
    noise: Tensor | None = None,
) -> Tensor:
    """How far the adapter moves the prediction for the class captions. Masks don't apply: all of it is to stay.

    With `generator` and `noise` as `training_loss` got them, the noisy latents are the same.
    """
    noise = torch.randn(batch.latents.shape, generator=generator) if noise is None else noise
    up = partial(uploaded, device=network.device)
    rows = [row for row, conditions in enumerate(batch.class_conditions) if conditions]
    inputs = up(batch.latents[rows]), up(noise[rows]), levels[rows], list(filter(None, batch.class_conditions))
    with torch.no_grad(), adapter.switched_off():
        base = network.prediction_error(*inputs, torch.Generator().set_state(generator.get_state()))
    own = network.prediction_error(*inputs, generator)
    sound = None if own.sound is None or base.sound is None else own.sound - base.sound
    drift = PredictionError(own.picture - base.picture, sound)  # The target cancels.
    return _mean_square(drift, loss_weights(up(levels[rows]), weighting)) * len(rows) / len(levels)


def _mean_square(error: PredictionError, by_level: Tensor, by_place: Tensor | float = 1.0) -> Tensor:
    loss = (error.picture.square() * (by_place * by_level.view(-1, 1, 1, 1, 1))).mean()
    if error.sound is not None:
        loss = loss + (error.sound.square().mean(dim=1) * by_level).mean()
    return loss


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For the update that follows `step` finished ones."""
    assert settings.learning_rate
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    taken, span = step - settings.warmup_steps, max(1, settings.steps - settings.warmup_steps)
    if settings.schedule == "cosine_with_restarts":
        taken = taken * settings.schedule_cycles % span
    done = taken / span
    factor = {"constant": 1.0, "linear": 1 - done}.get(settings.schedule, (1 + math.cos(math.pi * done)) / 2)
    return settings.learning_rate * factor
