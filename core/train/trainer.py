"""One optimizer step, validation, and the state that carries a run across a restart."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..settings.train import TrainSettings
from .adapter.adapter import Adapter
from .average import MovingAverage
from .loader import SeededBatch
from .objective import draw_noise, in_range, learning_rate, loss_and_rows, preservation_loss, training_loss
from .optimizers import averages, can_skip_on_device, make_optimizer, pack_state, step_unless, unpack_state
from .ranks import Ranks
from .run.item_losses import ItemLoss
from .trainable import TrainingNetwork

_VALIDATION_LEVELS = (0.2, 0.5, 0.8)
_FP16_LOSS_SCALE = 2.0**16
"""Unscaled, most of a mean's gradient is below fp16's range."""
_LOSS_SCALE_GROWS_EVERY = 500


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    epoch: int
    suspects: tuple[Path, ...]
    """If the loss or the gradient was not finite: the items to look at. The step was then skipped."""
    learning_rate: float
    """With Prodigy, times the step size that it has found."""
    preservation_loss: float | None
    """Before its weight, and no part of `loss`. None if no item of the step had a class caption."""
    items: list[ItemLoss]
    """Of all ranks."""


class _Losses(NamedTuple):
    """Still on the device."""

    whole: Tensor
    """As `_BatchResult.losses`."""
    rows: Tensor


class _BatchResult(NamedTuple):
    losses: list[float]
    """The training loss, and that of output preservation if there is one."""
    rows: list[float]
    epoch: int
    paths: list[str]
    items: list[ItemLoss]

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.losses + self.rows))


class Trainer:
    def __init__(
        self, network: TrainingNetwork, adapter: Adapter, settings: TrainSettings, ranks: Ranks | None = None
    ) -> None:
        """`settings.accumulation` counts the batches of all ranks."""
        self.network = network
        self.adapter = adapter
        self.settings = settings
        self.ranks = ranks or Ranks()
        self._parameters = list(adapter.parameters.values())
        with torch.inference_mode(False):
            self.optimizer = make_optimizer(self._parameters, settings, network.device)
        self._average = MovingAverage(adapter.parameters, settings.ema_decay) if settings.ema_decay else None
        self._most_loss_scale = _FP16_LOSS_SCALE if network.dtype == torch.float16 else 1.0
        self.loss_scale = self._most_loss_scale
        self.step = 0
        self.bad_steps = 0
        """How many of the latest steps were skipped."""
        self.consistent = True
        """False while the weights are being changed: a state saved then would be of no step at all."""
        self._interrupt: KeyboardInterrupt | None = None

    @torch.inference_mode(False)
    @torch.enable_grad()
    def train_step(self, draws: Iterable[SeededBatch]) -> StepResult:
        """Accumulate over the draws and update. An exception from `draws` leaves the last step's state.

        The host waits for the device once, to read the losses and the gradient's norm.
        """
        rate = learning_rate(self.settings, self.step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        scale = self.loss_scale
        taken = self._accumulate(draws, scale)
        norm, results = self._update(taken, scale)
        while scale > 1 and not math.isfinite(norm) and all(result.finite for result in results):
            # The scale overflowed, not the model: take the same batches again, so that no step is lost to it.
            self.consistent = True
            scale = max(1.0, scale / 4)
            norm, results = self._update(self._accumulate([draw for draw, _ in taken], scale), scale)
        faulty = [result for result in results if not result.finite]
        if not faulty and not math.isfinite(norm):
            faulty = results
        suspects = tuple(Path(path) for result in faulty for path in result.paths)

        if not suspects:
            self.loss_scale = scale
            if self._average:
                self._average.update(self.step + 1)
        self.step += 1
        self.bad_steps = self.bad_steps + 1 if suspects else 0
        if self.step % _LOSS_SCALE_GROWS_EVERY == 0:
            self.loss_scale = min(self._most_loss_scale, 2 * self.loss_scale)
        self.consistent = True
        self.optimizer.zero_grad()
        self.adapter.refresh()
        if interrupt := self._interrupt:
            self._interrupt = None
            raise interrupt
        rate *= self.optimizer.param_groups[0].get("d", 1)
        loss = sum(result.losses[0] for result in results) / len(results)
        drifts = [drift for result in results for drift in result.losses[1:]]
        drift = sum(drifts) / len(results) if drifts else None
        items = [item for result in results for item in result.items]
        return StepResult(loss, norm, max(result.epoch for result in results), suspects, rate, drift, items)

    def _accumulate(self, draws: Iterable[SeededBatch], scale: float) -> list[tuple[SeededBatch, _Losses]]:
        """Each draw with its losses. A failed pass leaves partial gradients, so after a recovery all start again."""
        self.optimizer.zero_grad()
        taken: list[SeededBatch] = []
        losses: list[_Losses] = []
        for draw in draws:
            taken.append(draw)
            while len(losses) < len(taken):
                try:
                    losses.append(self._backward(taken[len(losses)], scale))
                except RuntimeError as error:
                    if not self.network.recover(error):
                        raise
                    losses.clear()
                    self.optimizer.zero_grad()
        return list(zip(taken, losses, strict=True))

    def _update(self, taken: list[tuple[SeededBatch, _Losses]], scale: float) -> tuple[float, list[_BatchResult]]:
        """Sum the gradients of all ranks, unscale and clip them, and step if they and all losses are finite.

        Returns their norm, and every rank's batches. The caller makes the state consistent again.
        """
        self.ranks.sum_gradients(self._parameters)
        if scale != 1:
            torch._foreach_div_([p.grad for p in self._parameters if p.grad is not None], scale)
        total = torch.nn.utils.clip_grad_norm_(self._parameters, self.settings.max_grad_norm or math.inf)
        figures = torch.cat([total[None], *(part for _, losses in taken for part in losses)])
        # Queued ahead of the read, the update is prepared while the device still works on the backward pass.
        ahead = self.ranks.count == 1 and can_skip_on_device(self.optimizer, figures.device)
        if ahead:
            self.consistent = False
            step_unless(self.optimizer, ~figures.isfinite().all())
        numbers = iter(self._read(figures))
        norm, own = next(numbers), []
        for draw, losses in taken:
            whole, rows = (list(islice(numbers, len(part))) for part in losses)
            items = [watched.with_loss(rows) for watched in draw.watched]
            own.append(_BatchResult(whole, rows, draw.epoch, list(map(str, draw.batch.paths)), items))
        results = [_BatchResult(*result) for results in self.ranks.gather(own) for result in results]
        self.consistent = False
        if not ahead and math.isfinite(norm) and all(result.finite for result in results):
            self.optimizer.step()
        return norm, results

    def _read(self, figures: Tensor) -> list[float]:
        """Ctrl+C mostly lands in this wait. The update may be under way by then, so the step is finished first."""
        try:
            return figures.tolist()
        except KeyboardInterrupt as interrupt:
            self._interrupt = interrupt
            return figures.tolist()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def probe_memory(self, draws: Iterable[SeededBatch]) -> None:
        """Take the memory that these batches need, and learn nothing."""
        self._accumulate(draws, self.loss_scale)
        self.optimizer.zero_grad()

    def _backward(self, draw: SeededBatch, scale: float) -> _Losses:
        """Each loss goes backward by itself, so that only one graph is held at a time."""
        settings, batch, weighting = self.settings, draw.batch, self.settings.loss_weighting
        noise = draw.noise or draw_noise(batch, settings, draw.generator(), draw.tokens)
        loss, rows = loss_and_rows(self.network, batch, noise.levels, noise.generator(), weighting, noise.values)
        (loss * scale / settings.accumulation).backward()
        if not any(batch.class_conditions):
            return _Losses(loss.detach()[None], rows)
        drift = preservation_loss(
            self.network, self.adapter, batch, noise.levels, noise.generator(), weighting, noise.values
        )
        (drift * settings.preservation_weight * scale / settings.accumulation).backward()
        return _Losses(torch.stack([loss, drift]).detach(), rows)

    def undo_skipped_step(self) -> None:
        """Don't count the last step, which was skipped and so changed nothing."""
        assert self.bad_steps
        self.step, self.bad_steps = self.step - 1, self.bad_steps - 1

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The adapter holds the weights to sample with and to save. Afterwards it is as before, to the last bit."""
        with torch.inference_mode(False), torch.no_grad():
            if not (self._average or averages(self.optimizer)):
                yield
                return
            training = [parameter.clone() for parameter in self._parameters]
            self.consistent = False
            if self._average:
                self._average.apply()
            else:
                self.optimizer.eval()
            try:
                self.adapter.refresh()
                yield
            finally:
                if averages(self.optimizer):
                    self.optimizer.train()  # Undoes eval only up to rounding.
                for parameter, value in zip(self._parameters, training, strict=True):
                    parameter.copy_(value)
                self.consistent = True
                self.adapter.refresh()

    def validate(self, draws: Iterable[SeededBatch]) -> float:
        """The mean loss over all ranks' draws, at fixed noise levels and without loss weighting."""
        with self.evaluating():
            found = [loss for draw in draws for loss in self._at_fixed_levels(draw)]
            own = torch.stack(found).tolist() if found else []
        losses = [loss for share in self.ranks.gather(own) for loss in share]
        return math.fsum(losses) / len(losses)

    def _at_fixed_levels(self, draw: SeededBatch) -> Iterator[Tensor]:
        generator = draw.generator()
        for level in (in_range(share, self.settings) for share in _VALIDATION_LEVELS):
            yield training_loss(self.network, draw.batch, torch.tensor([level]), generator)

    def release(self) -> None:
        """Frees the memory now. After a cancel, the traceback refers to this trainer until the next collection."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        self._average = None
        with torch.inference_mode(False):
            for parameter in self._parameters:
                parameter.data = parameter.new_empty(0)

    def state(self) -> dict[str, Tensor]:
        return {
            "bad_steps": torch.tensor([self.bad_steps]),
            **({"loss_scale": torch.tensor([self.loss_scale])} if self._most_loss_scale > 1 else {}),
            **{key: weight.detach().to("cpu", copy=True) for key, weight in self._weights().items()},
            **{f"optimizer/{key}": value for key, value in pack_state(self.optimizer).items()},
        }

    def fits(self, tensors: dict[str, Tensor]) -> bool:
        """Whether a state holds the weights of this adapter."""
        stored = {key: tensor.shape for key, tensor in tensors.items() if key.startswith(("weight/", "average/"))}
        return stored == {key: weight.shape for key, weight in self._weights().items()}

    def _weights(self) -> dict[str, Tensor]:
        """By their keys in a state."""
        kinds: dict[str, Mapping[str, Tensor]]
        kinds = {"weight": self.adapter.parameters, "average": self._average.values if self._average else {}}
        return {f"{kind}/{name}": weight for kind, weights in kinds.items() for name, weight in weights.items()}

    @torch.inference_mode(False)
    def restore(self, step: int, tensors: dict[str, Tensor]) -> None:
        for key, weight in self._weights().items():
            weight.data.copy_(tensors[key])
        self.adapter.refresh()
        unpack_state(self.optimizer, {key.removeprefix("optimizer/"): value for key, value in tensors.items()})
        self.step = step
        self.bad_steps = int(tensors["bad_steps"])
        self.loss_scale = min(self._most_loss_scale, float(tensors.get("loss_scale", math.inf)))
