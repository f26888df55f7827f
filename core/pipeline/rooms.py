"""The memory that each bucket leaves for selective recomputation, by our families' estimate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from ..accel.recompute import Room, bucket_name
from ..model import memory
from ..model.activations import unrecomputed_bytes
from ..model.model import Model
from ..settings.train import TrainSettings
from ..settings.workload import Workload
from ..train.adapter.adapter import Adapter
from ..train.adapter.layers import Layer

_SIDE = 1024
_FRAMES = 64


def training_workload(layers: Sequence[Layer], adapter: Adapter, settings: TrainSettings) -> Workload:
    """Without a size."""
    return Workload(
        0,
        0,
        0,
        start_image=settings.task == "image-to-video",
        trained_values=sum(factor.numel() for factor in adapter.parameters.values()),
        averaged=bool(settings.ema_decay),
        adapter=adapter.kind,
        adapted_values=sum(math.prod(layer.shape) for layer in layers if layer.path in adapter.layers),
    )


class Rooms:
    def __init__(self, model: Model, device: torch.device, limit: int, workload: Workload) -> None:
        self._model = model
        self._device = device
        self._limit = limit
        self._workload = workload
        self._known: dict[torch.Size, tuple[str, Callable[[], Room]]] = {}

    def of(self, latents: torch.Size) -> tuple[str, Callable[[], Room]]:
        """The bucket's name and room, from the shape of a batch's latents."""
        if latents not in self._known:
            rows, _, frames, height, width = latents
            _, more, cells, _ = self._model.family.latent_shape(self._model.spec("vae"), _FRAMES + 1, _SIDE, _SIDE)
            frames = 1 + (frames - 1) * _FRAMES // max(1, more - 1)
            height, width = height * _SIDE // cells, width * _SIDE // cells
            workload = replace(self._workload, frames=frames, height=height, width=width, batch=rows)
            self._known[latents] = bucket_name(rows, frames, height, width), cache(partial(self._room, workload))
        return self._known[latents]

    def _room(self, workload: Workload) -> Room:
        """An offloaded block is always recomputed, or autograd would hold its weights on the device."""
        model = self._model
        spare = self._limit - memory.estimate(model, workload, self._device).denoiser
        whole = unrecomputed_bytes(model, workload, model.placement(self._device, training=True))
        return Room(lambda _: spare, None if model.accel.offload_blocks else lambda *_: whole)
