"""`TrainingNetwork` over the user's MODEL."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....core.accel.recompute import Room, bucket_name
from ....core.cache.batch import Batch
from ....core.cache.encoders import Tensors
from ....core.devices import uploaded
from ....core.errors import KilnError, brief, explained
from ....core.patching import patched
from ....core.progress import Progress
from ....core.report import Report
from ....core.settings.request import Request
from ....core.timing import FastPath
from ....core.train.adapter.adapter import Adapter
from ....core.train.trainable import PredictionError, Sampled
from . import objective, preview
from .backward import footprint
from .backward.self_check import WrongGradientError, check_compiled, check_step
from .encoders import StockEncoders
from .objective import SOUND, Row
from .session import Session
from .structure import linear_layers

_CHECK_SIDE = 256
_CHECK_LATENT_FRAMES = 2
_MEASURE_AGAIN = 1.1
"""A batch that is this much larger than any before it is measured."""
_HEADROOM = 1.2
"""For that much, and for the allocator's gaps."""
_STATE_BYTES = 12
"""For each trained value: its gradient and Adam's two moments."""
_WEIGHT_COPIES_BYTES = 10
"""For each value of the layer at work: as it is moved, patched in fp32, and dequantized."""


class StockNetwork:
    def __init__(self, encoders: StockEncoders, adapter: Adapter, session: Session, report: Report) -> None:
        self._encoders = encoders
        self._stock = encoders.stock
        self._adapter = adapter
        self._session = session
        self._model = session.patcher.model
        self._sampling = copy.deepcopy(session.patcher.get_model_object("model_sampling")).cpu()
        """Turns noise levels into sigmas without a wait for the device."""
        self._report = report
        self._measured: tuple[int, ...] = ()
        """The most values so far in a batch's conditions, and in its latents."""
        self._needs: tuple[footprint.Activations, int]
        """Of the latest batch that was measured, and the bytes that are free for activations."""

    @property
    def device(self) -> torch.device:
        return self._session.patcher.load_device

    @property
    def dtype(self) -> torch.dtype:
        return self._stock.dtype

    def prediction_error(
        self, latents: Tensor, noise: Tensor, levels: Tensor, conditions: Sequence[Tensors], generator: torch.Generator
    ) -> PredictionError:
        shape = self._stock.host_latent(latents).shape
        self._session.open(int(self._model.memory_required(shape)))
        each = zip(latents.split(1), noise.split(1), levels.cpu().split(1), conditions, strict=True)
        rows = [self._row(*row, generator) for row in each]
        calls = self._calls(rows)
        size = sum(tensor.numel() for entry in conditions for tensor in entry.values()), latents.numel()
        if torch.is_grad_enabled():
            self._make_room(size, [[rows[place] for place in call] for call in calls])

        errors: dict[int, list[Tensor]] = {}
        for call in calls:
            forward = objective.denoiser(
                self._model, [rows[place] for place in call], self._session.transformer_options
            )
            if torch.is_grad_enabled() and self._session.tape.recomputation:
                self._session.tape.recomputation.begin(self._bucket(latents), partial(self._room, len(calls)))
            denoised = self._session.tape.record(forward) if torch.is_grad_enabled() else forward()
            for place, row in zip(call, denoised.split(1), strict=True):
                errors[place] = objective.stream_errors(self._model, rows[place], row)
        picture = torch.cat([errors[place][0] for place in range(len(rows))]).reshape(latents.shape)
        if not any(SOUND in entry for entry in conditions):
            return PredictionError(picture)
        sounds = [
            errors[place][1] if SOUND in entry else picture.new_zeros(1) for place, entry in enumerate(conditions)
        ]
        # Sounds differ in length. Each is padded, and scaled so that its mean square stays.
        longest = max(sound.numel() for sound in sounds)
        scaled = [sound.flatten() * (longest / sound.numel()) ** 0.5 for sound in sounds]
        return PredictionError(picture, torch.nn.utils.rnn.pad_sequence(scaled, batch_first=True))

    def _row(self, latent: Tensor, noise: Tensor, level: Tensor, entry: Tensors, generator: torch.Generator) -> Row:
        latent = self._stock.host_latent(latent)
        sounds = [entry[SOUND][None].float()] if SOUND in entry else self._stock.silence(latent)
        noises = [
            noise.view(latent.shape),
            *(uploaded(torch.randn(s.shape, generator=generator), self.device) for s in sounds),
        ]
        sigma = uploaded(objective.sigmas(self._sampling, level), self.device)
        return objective.noised_row(self._model, [latent, *sounds], noises, sigma, entry, self._stock.recipe.options)

    def _calls(self, rows: Sequence[Row]) -> list[list[int]]:
        """The rows that go through the model together."""
        calls: list[list[int]] = []
        for place, row in enumerate(rows):
            fitting = (call for call in calls if self._stock.recipe.batches and rows[call[0]].batches_with(row))
            if call := next(fitting, None):
                call.append(place)
            else:
                calls.append([place])
        return calls

    def _make_room(self, size: tuple[int, int], calls: Sequence[Sequence[Row]]) -> None:
        """Tells the host what a step needs, so that it offloads enough of the weights."""
        if self._measured and all(new <= old * _MEASURE_AGAIN for new, old in zip(size, self._measured, strict=True)):
            return
        session = self._session
        self._measured = tuple(map(max, size, self._measured or size))
        forwards = [objective.denoiser(self._model, rows, session.transformer_options) for rows in calls]
        with session.eager():
            activations = footprint.measure(session.tape, session.net, session.blocks, forwards)
        state = _STATE_BYTES * sum(factor.numel() for factor in self._adapter.parameters.values())
        largest = max(layer.in_features * layer.out_features for _, layer in linear_layers(session.net))
        fixed = state + _WEIGHT_COPIES_BYTES * largest
        session.open(int(_HEADROOM * activations.peak(session.checkpointing)) + fixed)
        self._needs = activations, session.free_bytes() - fixed
        loaded, whole = session.patcher.loaded_size(), session.patcher.model_size()
        offloaded = (
            f", and ComfyUI streams {(whole - loaded) / 1e9:.1f} GB of weights from RAM" if loaded < whole else ""
        )
        self._report.engaged["memory"] = f"{session.reserved / 1e9:.1f} GB is kept free for a step{offloaded}"

    def _bucket(self, latents: Tensor) -> str:
        rows, _, frames, height, width = latents.shape
        frames = 1 + (frames - 1) * self._stock.media.frame_step
        return bucket_name(rows, frames, height * self._stock.cell, width * self._stock.cell)

    def _room(self, calls: int) -> Room:
        """For one of a batch's calls, scaled from the batch that was measured."""
        activations, free = self._needs
        least = _HEADROOM * activations.peak(True) / activations.first_inputs
        return Room(
            lambda first_input: int(free / calls - least * first_input),
            lambda block, first_input: activations.blocks[block] * first_input // activations.first_inputs,
        )

    @property
    def fast_paths(self) -> list[FastPath]:
        return self._session.recomputation.fast_paths

    def recover(self, error: RuntimeError) -> bool:
        return self._session.recomputation.recover(error)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def check_gradients(self, batch: Batch, level: float, report: Report) -> None:
        batch = self._small(batch)
        latents, levels = batch.latents.to(self.device), torch.tensor([level])

        def error() -> Tensor:
            generator = torch.Generator().manual_seed(0)
            noise = torch.randn(batch.latents.shape, generator=generator).to(self.device)
            found = self.prediction_error(latents, noise, levels, batch.conditions, generator)
            return torch.cat([part.flatten() for part in found if part is not None])

        session, name = self._session, self._stock.name
        factors = list(self._adapter.parameters.values())
        try:
            with explained(), session.eager(), patched(session.tape, recomputation=None):
                checked = check_step(session.tape, session.net, factors, error)
        except WrongGradientError as fault:
            raise KilnError(
                f"{name} failed the gradient self-check at {fault.layer}, so nothing was trained: {fault.cause}. "
                "Take nodes that patch the model, and flags such as --use-sage-attention or --fast, out of the way."
            ) from fault
        except KilnError:
            raise
        except Exception as failure:
            if comfy.model_management.is_oom(failure):
                raise
            raise KilnError(
                f"{name} could not take a training step on {batch.paths[0].name} ({brief(failure)}): "
                f"check that the CLIP and the VAE are those of {self._stock.title}, and that this workflow can sample."
            ) from failure
        idle = f"; {checked.idle_factors} factors of the LoRA cannot affect the output" if checked.idle_factors else ""
        report.engaged["gradient self-check"] = (
            f"passed, on {checked.tensors:,} saved tensors and {checked.layers:,} layers{idle}"
        )
        if session.checkpointing:
            report.engaged["gradient checkpointing"] = f"{len(session.tape.checkpointed)} blocks"
        if session.compiling and session.compiling.on:
            with patched(session.tape, recomputation=None):
                check_compiled(session.compiling, factors, error)

    def _small(self, batch: Batch) -> Batch:
        """A corner of the latent, unless a condition has to match its size."""
        if any(name == SOUND or tensor.ndim > 3 for name, tensor in batch.conditions[0].items()):
            return batch
        side = math.ceil(_CHECK_SIDE / self._stock.media.size_step) * self._stock.media.size_step // self._stock.cell
        return replace(batch, latents=batch.latents[:, :, :_CHECK_LATENT_FRAMES, :side, :side].clone())

    def preview(self, request: Request, encoded: Any, progress: Progress) -> Sampled:
        self._session.pause()
        stock = replace(self._stock, patcher=self._session.patcher).with_lora(self._adapter.export())
        return preview.sample(stock, self._encoders, request, encoded, progress, self._report)
