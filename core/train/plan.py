"""Everything about a run that can be settled, or refused, before a cache is built or a weight is loaded."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..cache.index import Cache
from ..data.batches import steps_per_epoch
from ..errors import KilnError
from ..report import Report
from ..settings.train import FREE_ON_RESUME, MAX_STEPS, TrainSettings
from ..settings.workload import Workload
from ..weights.lora import Lora
from .adapter.adapter import factor_shapes
from .adapter.layers import Layer, chosen_layers
from .adapter.start import fitted
from .loader import BatchLoader
from .objective import cut_interval
from .optimizers import check_optimizer
from .previews import filled_preview
from .run.forks import Fork
from .trainable import Trainable


@dataclass(frozen=True)
class RunPlan:
    settings: TrainSettings
    """With the defaults filled in, and with `accumulation` counting the batches of all ranks."""
    model: dict[str, str]
    """Its name, and `Trainable.identity`."""
    layers: list[Layer]
    start: Lora | None
    checkpoint: Lora | None = None
    """That of `settings.fork_from`."""
    fork: Fork | None = None
    """The run that a new one leaves. Only the rank that writes knows it."""

    def counted(self, cache: Cache) -> "RunPlan":
        """With the steps that its epochs come to on this data, rounded up for each epoch as kohya's trainers do."""
        settings = self.settings
        if not settings.epochs:
            return self
        batches = steps_per_epoch([entry.item for entry in cache.entries if not entry.item.validation])
        steps = settings.epochs * max(1, math.ceil(batches / settings.accumulation))
        if steps > MAX_STEPS:
            raise KilnError(f"{settings.epochs:,} epochs are {steps:,} steps, more than {MAX_STEPS:,}: give fewer.")
        return replace(self, settings=replace(settings, steps=steps))

    def record(self) -> dict[str, Any]:
        """The settings as JSON. The file to start from is known by its content, so it may move."""
        kept = {name: value for name, value in asdict(self.settings).items() if name not in ("on_change", "fork_from")}
        return kept | {"start_from": self.start and f"file {self.start.digest[:12]}"}

    def digest(self, data: str) -> str:
        """Of what all ranks must agree on."""
        timing = ("steps", "save_every", "validate_every")
        shared = {
            name: value for name, value in self.record().items() if name in timing or not FREE_ON_RESUME.fullmatch(name)
        }
        base = [self.model["identity"], self.model["quantization"], self.checkpoint and self.checkpoint.digest]
        return hashlib.sha256(json.dumps([shared, base, data]).encode()).hexdigest()


def plan_run(model: Trainable, settings: TrainSettings, ranks: int = 1) -> RunPlan:
    model.check()
    title, media = model.encoders.title, model.encoders.media
    layers = chosen_layers(model.layers(), settings, title)
    if settings.preview_prompts and not media.video and (settings.preview_frames or 1) > 1:
        raise KilnError(f"{title} makes pictures, but preview_frames is {settings.preview_frames}: set it to 1.")
    for request in settings.previews(media):
        if not media.video and (request.frames or 1) > 1:
            raise KilnError(f"{title} makes pictures, but a preview prompt has --f {request.frames}: leave that out.")
    start, checkpoint = (model.read_lora(file) if file else None for file in (settings.start_from, settings.fork_from))
    for lora in filter(None, (checkpoint, start)):
        settings = fitted(settings, lora, {layer.path for layer in layers})
    settings = replace(settings.filled(model.defaults), accumulation=settings.accumulation * ranks)
    check_optimizer(settings, model.device)
    if settings.cuts and settings.timestep_sampling != "flux_shift":  # Which depends on the size of a batch.
        cut_interval(settings)
    return RunPlan(settings, {"name": model.name, **model.identity()}, layers, start, checkpoint)


def fitted_to_memory(
    model: Trainable, plan: RunPlan, loader: BatchLoader, report: Report
) -> tuple[Trainable, TrainSettings]:
    """By the largest batch. Neither offload nor checkpointing changes what is learnt."""
    settings = plan.settings
    rows = loader.batch_per_shape()[0]
    width, height = rows[0].item.bucket
    shapes = [shape for layer in plan.layers for shape in factor_shapes(layer.shape, settings).values()]
    workload = Workload(
        rows[0].item.frames,
        height,
        width,
        len(rows),
        start_image=settings.task == "image-to-video",
        trained_values=sum(map(math.prod, shapes)),
        checkpointing=settings.gradient_checkpointing,
        averaged=bool(settings.ema_decay),
        adapter=settings.adapter,
        adapted_values=sum(math.prod(layer.shape) for layer in plan.layers),
        previews=_previews(model, settings, loader.cache),
    )
    model, workload = model.fitted(workload, report)
    return model, replace(settings, gradient_checkpointing=workload.checkpointing)


def _previews(model: Trainable, settings: TrainSettings, cache: Cache) -> tuple[Workload, ...]:
    """Each size once. They are decoded as the cache was encoded."""
    workloads = []
    for line in settings.previews():
        request = filled_preview(line, model, cache)
        assert request.frames and request.height and request.width
        workload = Workload(
            request.frames,
            request.height,
            request.width,
            start_image=settings.task == "image-to-video",
            branches=1 if request.cfg == 1 else 2,
            vae_tile=model.defaults.vae_tile if request.vae.tile is None else request.vae.tile,
            vae=request.vae,
        )
        workloads.append(workload)
    return tuple(dict.fromkeys(workloads))
