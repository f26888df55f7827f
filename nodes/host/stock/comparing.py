"""`Subject` over the user's MODEL, CLIP and VAE: a cell is what Load LoRA, KSampler and VAE Decode give."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from ....core.data.pixels import fit
from ....core.errors import KilnError
from ....core.progress import Progress
from ....core.report import Report
from ....core.settings.framing import describe_crop
from ....core.settings.request import Request
from . import preview
from .encoders import StockEncoders
from .loras import known_loras, last_lora_fits, unknown_patches, without_loras
from .model import Partner, StockModel
from .trainable import StockTrainable


@dataclass(frozen=True)
class StockSubject:
    encoders: StockEncoders

    @property
    def stock(self) -> StockModel:
        return self.encoders.stock

    @property
    def name(self) -> str:
        return self.stock.name

    @property
    def fps(self) -> int:
        return self.stock.media.fps

    @property
    def experts(self) -> int:
        return 2 if self.stock.low_noise else 1

    @property
    def loras(self) -> list[tuple[Path, float]]:
        return [
            lora for patcher in (self.stock.patcher, self.stock.low_noise) if patcher for lora in known_loras(patcher)
        ]

    def without(self, files: Collection[Path]) -> Self:
        stock = self.stock
        low = stock.low_noise and without_loras(stock.low_noise, files)
        return self._on(replace(stock, patcher=without_loras(stock.patcher, files), low_noise=low))

    def with_loras(self, files: Sequence[Path], strength: float) -> Self:
        stock = self.stock.with_loras(files, strength)
        if not last_lora_fits(stock.patcher):
            raise KilnError(f"{files[0]} fits no layer of {self.name}: give the model that the run was trained on.")
        return self._on(stock)

    def filled(self, request: Request, report: Report) -> Request:
        stock = self.stock
        if request.solver != Request.solver or request.shift:
            report.not_engaged["solver and shift"] = f"ComfyUI samples with {preview.SAMPLER} and the MODEL's own shift"
        if unknown_patches(stock.patcher):
            report.note("The MODEL has LoRAs or merges from other nodes. They are in every cell, the base model's too.")
        if (image := request.start_image) and stock.recipe.edit and not stock.recipe.start:
            request = replace(request, references=(image,))
        filled = replace(request.filled(StockTrainable(self.encoders).defaults), shift=None)
        assert filled.width and filled.height
        step = stock.media.size_step  # A size that follows the image may be too fine for this model.
        width, height = (max(step, side - side % step) for side in (filled.width, filled.height))
        filled = replace(filled, width=request.width or width, height=request.height or height)
        filled.require_fit(stock.media)
        if filled.frames != 1 and not stock.media.video:
            raise KilnError(
                f"{stock.title} makes pictures, but {filled.frames} frames were asked for: set frames to 1."
            )
        if image is None:
            return filled
        size = request.width or width, request.height or height
        if crop := describe_crop(image.size, size, step):
            report.note(crop)
        image = fit(image, size)
        if filled.references:
            return replace(filled, start_image=None, references=(image,))
        if not stock.recipe.start:
            raise KilnError(f"{stock.title} takes no image to start from or to edit: leave it out.")
        self.encoders.check(["start"])
        return replace(filled, start_image=image)

    def encode(self, request: Request, progress: Progress) -> preview.Encoded:
        progress("Encoding prompts", 0, 1)
        return preview.encode(self.encoders, request)

    def sample(self, request: Request, encoded: preview.Encoded, progress: Progress, report: Report) -> Tensor:
        stock = self.stock
        if stock.low_noise:
            boundary = (stock.boundary or stock.recipe.boundary) / 1000
            stock = replace(stock, partner=Partner(stock.low_noise, boundary, goes_first=False))
        pixels, sound = preview.sample(stock, self.encoders, request, encoded, progress, report)
        if sound:
            report.not_engaged["sound"] = "a grid of clips is silent"
        return (pixels * 255).clamp(0, 255).floor()  # As Save Image does.

    def fields(self, request: Request) -> dict[str, object]:
        return {"Sampler": preview.SAMPLER, "Schedule type": self.stock.recipe.preview_scheduler}

    def _on(self, stock: StockModel) -> Self:
        return replace(self, encoders=replace(self.encoders, stock=stock))
