"""Fitting a run into the model's memory preset, before any weight loads."""

from dataclasses import replace

import torch

from ..model import memory
from ..model.model import Model
from ..report import Report
from ..settings.train import TrainSettings
from .adapter.layers import chosen_layers
from .loader import BatchLoader


def fitted_to_memory(
    model: Model, settings: TrainSettings, loader: BatchLoader, device: torch.device, report: Report
) -> tuple[Model, TrainSettings]:
    """By the largest batch. Neither offload nor checkpointing changes what is learnt."""
    assert settings.rank
    dit, rows = model.spec("dit").skeleton, loader.batch_per_shape()[0]
    sides = sum(sum(dit.get_parameter(f"{path}.weight").shape) for path in chosen_layers(model.family, dit, settings))
    (width, height), frames = rows[0].item.bucket, rows[0].item.frames
    job = memory.Workload(
        frames,
        height,
        width,
        len(rows),
        start_image=settings.task == "image-to-video",
        trained_values=sides * settings.rank * (2 if settings.adapter == "loha" else 1),
        checkpointing=settings.gradient_checkpointing,
        vae_tile=model.defaults.vae_tile if settings.preview_prompts else None,
    )
    model, job = memory.fitted(model, job, device, report)
    return model, replace(settings, gradient_checkpointing=job.checkpointing)
