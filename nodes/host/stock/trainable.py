"""`Trainable` over the user's MODEL, CLIP and VAE."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import comfy.lora
import torch

from ....core.devices import dtype_name
from ....core.errors import KilnError
from ....core.progress import Progress
from ....core.report import Report, escaped
from ....core.settings.model import Defaults
from ....core.settings.request import Request
from ....core.settings.train import TrainSettings
from ....core.settings.workload import Workload
from ....core.train.adapter.adapter import Adapter
from ....core.train.adapter.layers import Layer, block_count
from ....core.weights.checkpoint import Checkpoint
from ....core.weights.lora import Lora, Site, read_lora
from ....core.weights.naming import WeightSlice
from . import preview
from .encoders import StockEncoders
from .formats import quantization
from .identity import identity
from .loras import known_loras
from .model import StockModel
from .network import StockNetwork
from .review import cautions, describe
from .session import Session
from .structure import adaptable_layers, linear_layers
from .training_adapter import Branches, read_branches


@dataclass(frozen=True)
class StockTrainable:
    encoders: StockEncoders

    @property
    def stock(self) -> StockModel:
        return self.encoders.stock

    @property
    def name(self) -> str:
        return self.stock.name

    @property
    def device(self) -> torch.device:
        return self.stock.patcher.load_device

    @property
    def defaults(self) -> Defaults:
        recipe, media = self.stock.recipe, self.stock.media
        return Defaults(
            resolution=media.resolution,
            width=media.resolution,
            height=media.resolution,
            frames=media.frames,
            steps=recipe.preview_steps,
            cfg=recipe.preview_cfg,
            shift=1.0,  # Previews take the MODEL's own.
            rank=recipe.rank,
            alpha=None if recipe.alpha == recipe.rank else recipe.alpha,  # None follows another rank too.
            learning_rate=recipe.learning_rate,
            timestep_shift=recipe.timestep_shift,
            fps=media.fps,
            timestep_sampling=recipe.timestep_sampling,
        )

    @property
    def lora_metadata(self) -> Mapping[str, str]:
        return {
            "modelspec.architecture": f"{self.stock.recipe.architecture or self.stock.host_class}/lora",
            "ss_base_model_version": self.stock.host_class,
            "ss_network_module": "networks.lora",
        }

    @property
    def loras(self) -> list[tuple[Path, float]]:
        """Those below the new one, for its previews to name."""
        return known_loras(self.stock.patcher)

    def check(self) -> None:
        self.stock.check()
        if not self.layers():
            raise KilnError(f"{self.name} has no blocks with linear layers for a LoRA to adapt: choose another model.")
        _ = self._branches

    @cached_property
    def _branches(self) -> Branches:
        file = self.stock.training_adapter
        return read_branches(file, self.stock.patcher.model, self.name) if file else {}

    def identity(self) -> dict[str, str]:
        formats = {quantization(layer) for _, layer in linear_layers(self.stock.net)}
        adapters = [Checkpoint.open(file).digest] if (file := self.stock.training_adapter) else []
        return {
            "identity": identity(self.stock.patcher, self.stock.prediction, *adapters),
            "quantization": " and ".join(sorted(filter(None, formats))) or "off",
            "precision": dtype_name(self.stock.dtype),
        }

    def layers(self) -> list[Layer]:
        return self._layers

    @cached_property
    def _layers(self) -> list[Layer]:
        return adaptable_layers(self.stock.net, self.stock.recipe.layers)

    def read_lora(self, path: Path) -> Lora:
        """Under any of the kohya-style names that the stock loader knows a whole layer by."""
        layers = {f"diffusion_model.{name}.weight": (name, layer) for name, layer in linear_layers(self.stock.net)}
        sites = {}
        for name, key in comfy.lora.model_lora_keys_unet(self.stock.patcher.model, {}).items():
            if name.startswith("lora_unet_") and isinstance(key, str) and key in layers:
                place, layer = layers[key]
                site = Site("dit", place, WeightSlice(f"{place}.weight"), (layer.out_features, layer.in_features))
                sites[name.removeprefix("lora_unet_")] = [site]
        blocks = block_count(self.layers())
        return read_lora(path, sites, 1.0, self.stock.title, blocks=blocks, absent={"lora_te": "text encoder"})

    def fitted(self, workload: Workload, report: Report) -> tuple[Self, Workload]:
        """The host offloads, once the network has measured what a step needs."""
        return self, workload

    def encode_preview(self, request: Request, progress: Progress) -> Any:
        return preview.encode(self.encoders, request)

    @contextmanager
    def load(
        self, adapter: Adapter, settings: TrainSettings, progress: Progress, report: Report
    ) -> Iterator[StockNetwork]:
        if adapter.kind == "dora" and self.stock.patcher.injections:
            raise KilnError(
                f"{self.name} has a bypass LoRA, which ComfyUI would leave out of a DoRA's magnitudes: "
                "apply it with Load LoRA, or set adapter to lora."
            )
        progress("Loading the model", 0, 1)
        for caution in cautions(self.stock):  # The report comes only when the hours are spent.
            logging.warning("Framekiln: %s", escaped(caution))
        with closing(Session(self.stock, adapter, settings, self._branches, report)) as session:
            if patches := session.sampling_patches():
                report.not_engaged[f"the MODEL's patches ({', '.join(patches)})"] = "they apply to previews only"
            session.open()
            yield StockNetwork(self.encoders, adapter, session, report)

    def review(self, lora: Path, report: Report) -> None:
        describe(self.stock, self.identity()["quantization"], lora, [layer.path for layer in self.layers()], report)
