"""What a KILN_MODEL carries, as the cache and the trainer need it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..core.requirements import MODELS, TRAINING
from ..core.settings.model import VaeOptions
from .host.job import Bar, device_job

if TYPE_CHECKING:
    from ..core.train.trainable import Trainable


@contextmanager
def training_job(model: Any, vae: VaeOptions) -> Iterator[tuple["Trainable", Bar]]:
    with device_job(*TRAINING, *MODELS) as (device, bar):
        from ..core.pipeline.trainable import FamilyTrainable

        yield FamilyTrainable(model, device, vae), bar
