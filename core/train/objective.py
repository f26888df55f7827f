"""The flow objective, and the learning rate over time."""

import math

import torch
from torch import Tensor

from ..cache.batch import Batch
from ..families.base import Denoiser
from ..sample.schedule import shifted
from .settings import TrainSettings


def draw_sigmas(count: int, settings: TrainSettings, generator: torch.Generator) -> Tensor:
    """Logit-normal noise levels, then shifted."""
    return shifted(torch.randn(count, generator=generator).sigmoid(), settings.timestep_shift or 1.0)


def flow_loss(denoiser: Denoiser, batch: Batch, sigmas: Tensor, generator: torch.Generator) -> Tensor:
    """Weighted mean squared error of the velocity, in fp32. Noise is drawn on the CPU, so any device sees the same."""
    device, dtype = denoiser.loaded.device, denoiser.loaded.dtype
    noise = torch.randn(batch.latents.shape, generator=generator).to(device)
    batch, sigmas = batch.to(device), sigmas.to(device)
    noisy = torch.lerp(batch.latents, noise, sigmas.view(-1, 1, 1, 1, 1))
    prepared = denoiser.prepare(batch.conditions)
    with torch.autocast(device.type, dtype) if dtype != torch.float32 else torch.autocast(device.type, enabled=False):
        velocity = denoiser(noisy, sigmas, prepared)
    return ((velocity - (noise - batch.latents)).square() * batch.weights).mean()


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For the update that follows `step` finished ones."""
    assert settings.learning_rate
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    done = (step - settings.warmup_steps) / max(1, settings.steps - settings.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.learning_rate * factor
