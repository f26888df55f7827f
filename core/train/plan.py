"""Everything about a run that can be settled, or refused, before a cache is built or a weight is loaded."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..errors import KilnError
from ..model.model import Model
from ..settings.train import FREE_ON_RESUME, TrainSettings
from ..weights.lora import Lora
from .adapter.layers import chosen_layers
from .adapter.start import fitted
from .optimizers import optimizer_class


@dataclass(frozen=True)
class RunPlan:
    settings: TrainSettings
    """With the defaults filled in, and with `accumulation` counting the batches of all ranks."""
    model: dict[str, str]
    start: Lora | None

    def record(self) -> dict[str, Any]:
        """The settings as JSON. The file to start from is known by its content, so it may move."""
        return asdict(self.settings) | {"start_from": self.start and f"file {self.start.digest[:12]}"}

    def digest(self, data: str) -> str:
        """Of what all ranks must agree on."""
        timing = ("steps", "save_every", "validate_every")
        shared = {
            name: value for name, value in self.record().items() if name in timing or not FREE_ON_RESUME.fullmatch(name)
        }
        return hashlib.sha256(json.dumps([shared, self.model["identity"], data]).encode()).hexdigest()


def plan_run(model: Model, settings: TrainSettings, ranks: int = 1) -> RunPlan:
    family, start = model.family, None
    family.require_training()
    model.check(family.denoiser_roles)
    optimizer_class(settings.optimizer)
    if model.accel.quantize == "int4" and settings.adapter != "lora":
        raise KilnError(f"PEFT cannot train a {settings.adapter} on int4 weights: choose int8, or the adapter lora.")
    layers = chosen_layers(family, model.spec("dit").skeleton, settings)
    if settings.preview_prompts and not family.video and (settings.preview_frames or 1) > 1:
        raise KilnError(f"{family.title} makes pictures, but preview_frames is {settings.preview_frames}: set it to 1.")
    if settings.start_from:
        start = model.with_lora(settings.start_from).loras[-1]
        settings = fitted(settings, start, set(layers))
    settings = replace(settings.filled(model.defaults), accumulation=settings.accumulation * ranks)
    return RunPlan(settings, {"name": model.name, "identity": model.identity(family.denoiser_roles)}, start)
