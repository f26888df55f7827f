"""What a grid needs of a model, and that over one of our families."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ...model.model import Model
from ...progress import Progress
from ...report import Report
from ...sample.conditions import encode_conditions
from ...sample.sampler import sample
from ...settings.request import Request


class Subject(Protocol):
    """Copies share their weights."""

    @property
    def name(self) -> str: ...

    @property
    def fps(self) -> int: ...

    @property
    def experts(self) -> int: ...

    @property
    def loras(self) -> list[tuple[Path, float]]:
        """Each with its strength."""

    def without(self, files: Collection[Path]) -> Self: ...

    def with_loras(self, files: Sequence[Path], strength: float) -> Self:
        """One for each expert. Raises if they are not for this model."""

    def filled(self, request: Request, report: Report) -> Request:
        """With the model's defaults. Raises if the model cannot make it."""

    def encode(self, request: Request, progress: Progress) -> Any:
        """For `sample`. All prompts come first, so that the text encoder takes the device once."""

    def sample(self, request: Request, encoded: Any, progress: Progress, report: Report) -> Tensor:
        """[frames, height, width, 3] in 0..255, whole numbers that are those of a picture saved by itself."""

    def fields(self, request: Request) -> dict[str, object]:
        """For the grid's parameters: how it samples."""


@dataclass(frozen=True)
class FamilySubject:
    model: Model
    device: torch.device
    rounding: Callable[[Tensor], Tensor] = torch.round
    """The command line rounds to 8 bits, and ComfyUI's Save Image truncates."""
    experts = 1

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def fps(self) -> int:
        return self.model.defaults.fps

    @property
    def loras(self) -> list[tuple[Path, float]]:
        return [(lora.path, lora.strength) for lora in self.model.loras]

    def without(self, files: Collection[Path]) -> Self:
        kept = tuple(lora for lora in self.model.loras if lora.path not in files)
        return replace(self, model=replace(self.model, loras=kept))

    def with_loras(self, files: Sequence[Path], strength: float) -> Self:
        return replace(self, model=self.model.with_lora(files[0], strength))

    def filled(self, request: Request, report: Report) -> Request:
        if self.model.step_cache:
            report.not_engaged["step cache"] = "its errors would pass for differences between checkpoints"
        self.model.family.require_prompt_sampling()
        request = request.filled(self.model.defaults)
        request.require_fit(self.model.media)
        return request

    def encode(self, request: Request, progress: Progress) -> None:
        """The model remembers its prompts."""
        encode_conditions(self.model, replace(request, start_image=None), self.device, progress)

    def sample(self, request: Request, encoded: None, progress: Progress, report: Report) -> Tensor:
        result = sample(replace(self.model, step_cache=None), request, self.device, progress=progress)
        engaged = {name: how for name, how in result.report.engaged.items() if not name.startswith("LoRA ")}
        report.add(replace(result.report, engaged=engaged))  # The grid's labels name the LoRAs.
        return self.rounding(result.pixels[0] * 255)

    def fields(self, request: Request) -> dict[str, object]:
        return {"Sampler": request.solver, "Shift": request.shift}
