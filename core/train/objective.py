"""The loss, its noise levels, and the learning rate over time."""

import math

import torch
from torch import Tensor

from ..cache.batch import Batch
from ..errors import KilnError
from ..schedule import shifted
from ..settings.train import TrainSettings
from .trainable import TrainingNetwork

_MODE_SCALE = 1.29
_LEAST_SIGMA = 0.001
_CUT_CANDIDATES = 4096
_CUT_ROUNDS = 1000


def draw_levels(count: int, settings: TrainSettings, generator: torch.Generator, tokens: int = 256) -> Tensor:
    """Noise levels in 0..1. `tokens`, per frame, matters to flux_shift alone."""
    if (settings.cut_below, settings.cut_above) == (0, 1000):
        return _uncut_levels(count, settings, generator, tokens)
    kept = torch.empty(0)
    for _ in range(_CUT_ROUNDS):
        levels = _uncut_levels(_CUT_CANDIDATES, settings, generator, tokens)
        kept = torch.cat([kept, levels[(levels >= settings.cut_below / 1000) & (levels < settings.cut_above / 1000)]])
        if len(kept) >= count:
            return kept[:count]
    raise KilnError(
        f"{settings.timestep_sampling} hardly ever draws a timestep from {settings.cut_below} to {settings.cut_above}: "
        "change timestep_shift, or choose uniform."
    )


def in_range(share: float, settings: TrainSettings) -> float:
    """The noise level that lies this far through the range that is left by the cut."""
    low, high = settings.cut_below / 1000, settings.cut_above / 1000
    return low + share * (high - low)


def _uncut_levels(count: int, settings: TrainSettings, generator: torch.Generator, tokens: int) -> Tensor:
    """By the modes of kohya's trainers."""
    mode, mean, scale = settings.timestep_sampling, settings.timestep_mean, settings.timestep_scale
    if mode in ("uniform", "sigma", "mode"):
        levels = torch.rand(count, generator=generator)
        if mode == "mode":
            levels = levels + (scale or _MODE_SCALE) * ((levels * math.pi / 2).cos().square() - 1 + levels)
    else:
        normal = torch.randn(count, generator=generator) * (scale or 1.0) + mean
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
    network: TrainingNetwork, batch: Batch, levels: Tensor, generator: torch.Generator, weighting: str = "none"
) -> Tensor:
    """Weighted mean squared error, in fp32. Noise is drawn on the CPU, so that any device sees the same."""
    noise = torch.randn(batch.latents.shape, generator=generator).to(network.device)
    batch, levels = batch.to(network.device), levels.to(network.device)
    error = network.prediction_error(batch.latents, noise, levels, batch.conditions, generator)
    by_level = loss_weights(levels, weighting)
    loss = (error.picture.square() * (batch.weights * by_level.view(-1, 1, 1, 1, 1))).mean()
    if error.sound is not None:
        loss = loss + (error.sound.square().mean(dim=1) * by_level).mean()
    return loss


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For the update that follows `step` finished ones."""
    assert settings.learning_rate
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    done = (step - settings.warmup_steps) / max(1, settings.steps - settings.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.learning_rate * factor
