"""`Trainable` over one of our families."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from .. import schedule
from ..accel.recompute import Recomputation
from ..accel.step_cache.run import StepCacheRun
from ..accel.training_products import training_products
from ..cache.batch import Batch
from ..cache.encoders import Tensors
from ..devices import dtype_name, uploaded
from ..model import memory, vae
from ..model.base import Denoiser
from ..model.component import Component
from ..model.model import Model
from ..model.speed_up import fast_paths_of
from ..progress import Progress
from ..report import Report
from ..sample.conditions import encode_conditions
from ..sample.sampler import denoise
from ..settings.model import Defaults, VaeOptions
from ..settings.request import Request
from ..settings.train import TrainSettings
from ..settings.workload import Workload
from ..timing import FastPath
from ..train.adapter.adapter import Adapter
from ..train.adapter.layers import Layer
from ..train.adapter.magnitudes import ReadWeight
from ..train.trainable import PredictionError, Sampled
from ..weights.lora import Lora, flat, report_loras
from ..weights.quantized import dense_weight
from ..weights.updates import Step, merged, steps_of
from .encoders import FamilyEncoders
from .rooms import Rooms, training_workload

_IN_BLOCK = re.compile(r"\D*(\d+)_(.*)")


@dataclass(frozen=True)
class FamilyTrainable:
    model: Model
    device: torch.device
    options: VaeOptions = field(default_factory=VaeOptions)

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def defaults(self) -> Defaults:
        return self.model.defaults

    @property
    def lora_metadata(self) -> Mapping[str, str]:
        return self.model.family.lora_metadata

    @property
    def loras(self) -> list[tuple[Path, float]]:
        """Those below the new one, for its previews to name."""
        return [(lora.path, lora.strength) for lora in self.model.loras]

    @property
    def encoders(self) -> FamilyEncoders:
        return FamilyEncoders(self.model, self.device, self.options)

    def check(self) -> None:
        self.model.family.require_training()
        self.model.check(self.model.family.denoiser_roles)

    def identity(self) -> dict[str, str]:
        placement = self.model.placement(self.device, training=True)
        converter = placement.quantization("dit", self.model.components["dit"])
        return {
            "identity": self.model.identity(self.model.family.denoiser_roles),
            # The two fp8 schemes differ only in sampling.
            "quantization": converter.scheme.partition("_")[0] if converter else "off",
            "precision": dtype_name(self.model.dtype(self.device)),
        }

    def layers(self) -> list[Layer]:
        family = self.model.family
        layers = []
        for path, linear in self.model.spec("dit").skeleton.named_modules():
            if re.fullmatch(family.lora_layers, path):
                source = family.parts["dit"].lora_namings[0](f"{path}.weight")
                module = flat(source.key.removesuffix(".weight"))
                place = _IN_BLOCK.fullmatch(module)
                assert place
                layers.append(Layer(path, module, int(place[1]), place[2], tuple(linear.weight.shape), source.part))
        return layers

    def read_lora(self, path: Path) -> Lora:
        return self.model.with_lora(path).loras[-1]

    def fitted(self, workload: Workload, report: Report) -> tuple[Self, Workload]:
        model, workload = memory.fitted(self.model, workload, self.device, report)
        return replace(self, model=model), workload

    def encode_preview(self, request: Request, progress: Progress) -> list[Tensors]:
        return encode_conditions(self._borrowed, request, self.device, progress)

    @cached_property
    def _borrowed(self) -> Model:
        """An encoder that has to be loaded for the previews is dropped with this, when the network loads."""
        parts = self.model.components.items()
        return replace(self.model, components={r: part if part.loaded else Component(part.spec) for r, part in parts})

    @contextmanager
    def load(
        self, adapter: Adapter, settings: TrainSettings, progress: Progress, report: Report
    ) -> Iterator["FamilyNetwork"]:
        vars(self).pop("_borrowed", None)
        model, family = self.model, self.model.family
        if settings.compile_blocks and model.accel.tier in ("eager", "off"):
            model = replace(model, accel=replace(model.accel, tier="compile"))
        limit = memory.budget(model, self.device)  # While the weights still count as free memory.
        checkpointing = settings.gradient_checkpointing
        with (
            model.use(family.denoiser_roles, self.device, progress, report=report, training=True) as loaded,
            training_products(
                dit := loaded.nets["dit"], settings, self.device, report, family.parts["dit"].quantizable
            ),
            adapter.attached(dit, self._weight_reader(dit, loaded.dtype)),
        ):
            denoiser = family.denoiser(loaded, report, checkpointing=checkpointing)
            selective = checkpointing and limit is not None and not loaded.reference
            denoiser.recomputation = Recomputation(self.device, report, fast_paths_of(dit), selective=selective)
            rooms = Rooms(model, self.device, limit or 0, training_workload(self.layers(), adapter, settings))
            yield FamilyNetwork(model, denoiser, denoiser.recomputation, rooms)

    def _weight_reader(self, net: nn.Module, dtype: torch.dtype) -> ReadWeight:
        """The model's LoRAs run beside their layers, but a DoRA meets the sum."""

        def stored(key: str) -> Tensor:
            return dense_weight(net.get_submodule(key.removesuffix(".weight"))).to(self.device)

        @cache
        def below() -> dict[str, list[Step]]:
            updates = [update for lora in self.model.loras for update in lora.updates if update.role == "dit"]
            return steps_of(updates, lambda key: stored(key).float())

        return lambda path: merged(stored(f"{path}.weight"), below().get(f"{path}.weight", [])).to(dtype)

    def review(self, lora: Path, report: Report) -> None:
        report_loras(self.model.loras, report)
        for below in self.model.loras:
            report.note(
                f"Trained on top of {below.path.name}, which the new LoRA does not contain: use the two together."
            )


@dataclass(frozen=True)
class FamilyNetwork:
    model: Model
    denoiser: Denoiser
    recomputation: Recomputation
    rooms: Rooms

    @property
    def device(self) -> torch.device:
        return self.denoiser.loaded.device

    @property
    def dtype(self) -> torch.dtype:
        return self.denoiser.loaded.dtype

    def prediction_error(
        self, latents: Tensor, noise: Tensor, levels: Tensor, conditions: Sequence[Tensors], generator: torch.Generator
    ) -> PredictionError:
        """Of the velocity along the straight path from the latent to the noise."""
        levels = uploaded(levels, self.device)
        prepared = self.denoiser.prepare(conditions)
        if torch.is_grad_enabled():
            self.recomputation.begin(*self.rooms.of(latents.shape))
        with self._autocast():
            velocity = self.denoiser(torch.lerp(latents, noise, levels.view(-1, 1, 1, 1, 1)), levels, prepared)
        return PredictionError(velocity - (noise - latents))

    @property
    def fast_paths(self) -> list[FastPath]:
        return self.recomputation.fast_paths

    def recover(self, error: RuntimeError) -> bool:
        return self.recomputation.recover(error)

    def check_gradients(self, batch: Batch, level: float, report: Report) -> None:
        """A family's forward is written for training, and its tests check the gradients."""

    def preview(self, request: Request, encoded: list[Tensors], progress: Progress) -> Sampled:
        assert request.frames and request.height and request.width and request.steps and request.shift
        model = self.model
        shape = model.family.latent_shape(model.spec("vae"), request.frames, request.height, request.width)
        noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(request.seed)).to(self.device)
        every_step = StepCacheRun(None, schedule.sigmas(request.steps, request.shift), None, Report())
        with self._autocast():
            latent = denoise(self.denoiser, encoded, noise, request, every_step, progress).cpu()
        with model.use(["vae"], self.device, progress, precision=request.vae.precision) as loaded:
            tick = partial(progress, "Decoding", 0, 1)
            return Sampled(vae.decode(model, loaded, latent, request.vae, tick, self.denoiser.report))

    def _autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)
