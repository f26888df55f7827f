"""The flow objective, and the learning rate over time."""

import math

import torch
from torch import Tensor

from ..cache.batch import Batch
from ..model.base import Denoiser, Loaded
from ..schedule import shifted
from ..settings.train import TrainSettings

_MODE_SCALE = 1.29
_LEAST_SIGMA = 0.001


def draw_sigmas(count: int, settings: TrainSettings, generator: torch.Generator, tokens: int = 256) -> Tensor:
    """Noise levels, by the modes of kohya's trainers. `tokens`, per frame, matters to flux_shift alone."""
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


def autocast(loaded: Loaded) -> torch.autocast:
    """Brings an adapter's fp32 weights to the model's precision for its products."""
    if loaded.dtype == torch.float32:
        return torch.autocast(loaded.device.type, enabled=False)
    return torch.autocast(loaded.device.type, loaded.dtype)


def flow_loss(
    denoiser: Denoiser, batch: Batch, sigmas: Tensor, generator: torch.Generator, weighting: str = "none"
) -> Tensor:
    """Weighted mean squared error of the velocity, in fp32. Noise is drawn on the CPU, so any device sees the same."""
    device = denoiser.loaded.device
    noise = torch.randn(batch.latents.shape, generator=generator).to(device)
    batch, sigmas = batch.to(device), sigmas.to(device)
    levels = sigmas.view(-1, 1, 1, 1, 1)
    prepared = denoiser.prepare(batch.conditions)
    with autocast(denoiser.loaded):
        velocity = denoiser(torch.lerp(batch.latents, noise, levels), sigmas, prepared)
    return ((velocity - (noise - batch.latents)).square() * (batch.weights * loss_weights(levels, weighting))).mean()


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For the update that follows `step` finished ones."""
    assert settings.learning_rate
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    done = (step - settings.warmup_steps) / max(1, settings.steps - settings.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.learning_rate * factor
