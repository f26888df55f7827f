"""What the trainer needs of a model. Our families and ComfyUI's own models both supply it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ..cache.batch import Batch
from ..cache.encoders import Encoders, Tensors
from ..media.types import Sound
from ..progress import Progress
from ..report import Report
from ..settings.model import Defaults
from ..settings.request import Request
from ..settings.train import TrainSettings
from ..settings.workload import Workload
from ..timing import FastPath
from ..weights.lora import Lora
from .adapter.adapter import Adapter
from .adapter.layers import Layer


class PredictionError(NamedTuple):
    """The prediction less its target, in fp32, in whatever the model predicts: velocity, noise or v."""

    picture: Tensor
    """In the latents' shape."""
    sound: Tensor | None = None
    """[rows, values]. Zero in a row that has no sound."""


class Sampled(NamedTuple):
    pixels: Tensor
    """[frames, height, width, 3] in 0..1."""
    sound: Sound | None = None


class TrainingNetwork(Protocol):
    """A model on its device, with an adapter attached."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """That it computes in."""

    def prediction_error(
        self, latents: Tensor, noise: Tensor, levels: Tensor, conditions: Sequence[Tensors], generator: torch.Generator
    ) -> PredictionError:
        """`levels` holds a noise level in 0..1 per row. `generator` is for any further noise.

        `levels` and `conditions` come on the CPU, where they can be read without a wait for the device.
        """

    @property
    def fast_paths(self) -> Sequence[FastPath]:
        """The exact ones that may or may not pay on this device, in the order in which to try them."""

    def recover(self, error: RuntimeError) -> bool:
        """After a pass has failed: give up what may have caused it. True if the pass is worth taking again."""

    def check_gradients(self, batch: Batch, level: float, report: Report) -> None:
        """Before the first step. Raises if the gradients cannot be trusted, and leaves none behind."""

    def preview(self, request: Request, encoded: Any, progress: Progress) -> Sampled: ...


class Trainable(Protocol):
    """Bound to a device. Only `encode_preview` and `load` bring weights to it."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def defaults(self) -> Defaults: ...

    @property
    def lora_metadata(self) -> Mapping[str, str]:
        """What tells a LoRA browser which model the file is for."""

    @property
    def encoders(self) -> Encoders: ...

    def check(self) -> None:
        """Raise now for anything that would stop this model from being trained."""

    def identity(self) -> dict[str, str]:
        """ "identity" stands for the weights with their LoRAs. "quantization" and "precision" are in words."""

    def layers(self) -> Sequence[Layer]:
        """Those that can be adapted, in the network's order."""

    def read_lora(self, path: Path) -> Lora: ...

    def fitted(self, workload: Workload, report: Report) -> tuple[Self, Workload]:
        """Arranged so that the workload fits the device. That changes nothing that is learnt."""

    def encode_preview(self, request: Request, progress: Progress) -> Any:
        """For `TrainingNetwork.preview`. It is called before the network takes the device."""

    def load(
        self, adapter: Adapter, settings: TrainSettings, progress: Progress, report: Report
    ) -> AbstractContextManager[TrainingNetwork]:
        """Afterwards the model is as it was, whatever happened."""

    def review(self, lora: Path, report: Report) -> None:
        """Note what the user must know to use the finished LoRA."""
