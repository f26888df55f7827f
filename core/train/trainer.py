"""One optimizer step, validation, and the state that carries a run across a restart."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..model.base import Denoiser
from ..settings.train import TrainSettings
from .adapter.adapter import Adapter
from .loader import SeededBatch
from .objective import draw_sigmas, flow_loss, learning_rate
from .optimizers import averages, make_optimizer, pack_state, unpack_state
from .ranks import Ranks

_VALIDATION_SIGMAS = (0.2, 0.5, 0.8)


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    epoch: int
    suspects: tuple[Path, ...]
    """If the loss or the gradient was not finite: the items to look at. The step was then skipped."""
    learning_rate: float
    """With Prodigy, times the step size that it has found."""


class Trainer:
    def __init__(
        self, denoiser: Denoiser, adapter: Adapter, settings: TrainSettings, ranks: Ranks | None = None
    ) -> None:
        """`settings.accumulation` counts the batches of all ranks."""
        self.denoiser, self.adapter, self.settings, self.ranks = denoiser, adapter, settings, ranks or Ranks()
        self._parameters = list(adapter.parameters.values())
        with torch.inference_mode(False):
            self.optimizer = make_optimizer(self._parameters, settings, denoiser.loaded.device)
        self.step = 0
        self.bad_steps = 0
        """How many of the latest steps were skipped."""
        self.consistent = True
        """False while the weights are being changed: a state saved then would be of no step at all."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def train_step(self, draws: Iterable[SeededBatch]) -> StepResult:
        """Accumulate over the draws and update. An exception from `draws` leaves the last step's state."""
        self.optimizer.zero_grad()
        taken = [(self._backward(draw), draw.epoch, [str(path) for path in draw.batch.paths]) for draw in draws]
        self.ranks.sum_gradients(self._parameters)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self.settings.max_grad_norm or math.inf).item()
        everyones = self.ranks.gather([(loss.item(), epoch, paths) for loss, epoch, paths in taken])
        losses, epochs, batches = zip(*(row for rows in everyones for row in rows), strict=True)
        faulty = [batch for batch, loss in zip(batches, losses, strict=True) if not math.isfinite(loss)]
        suspects = tuple(Path(path) for batch in faulty or (() if math.isfinite(norm) else batches) for path in batch)

        rate = learning_rate(self.settings, self.step)
        self.consistent = False
        if not suspects:
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        self.step += 1
        self.bad_steps = self.bad_steps + 1 if suspects else 0
        self.consistent = True
        self.optimizer.zero_grad()
        rate *= self.optimizer.param_groups[0].get("d", 1)
        return StepResult(sum(losses) / len(losses), norm, max(epochs), suspects, rate)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def probe_memory(self, draws: Iterable[SeededBatch]) -> None:
        """Take the memory that these batches need, and learn nothing."""
        for draw in draws:
            self._backward(draw)
        self.optimizer.zero_grad()

    def _backward(self, draw: SeededBatch) -> Tensor:
        rows, *_, height, width = draw.batch.latents.shape
        sigmas = draw_sigmas(rows, self.settings, draw.generator, (height // 2) * (width // 2))
        loss = flow_loss(self.denoiser, draw.batch, sigmas, draw.generator, self.settings.loss_weighting)
        (loss / self.settings.accumulation).backward()
        return loss.detach()

    def undo_skipped_step(self) -> None:
        """Don't count the last step, which was skipped and so changed nothing."""
        assert self.bad_steps
        self.step, self.bad_steps = self.step - 1, self.bad_steps - 1

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The adapter holds the weights to sample with and to save. Afterwards it is as before, to the last bit."""
        with torch.inference_mode(False), torch.no_grad():
            if not averages(self.optimizer):
                yield
                return
            training = [parameter.clone() for parameter in self._parameters]
            self.consistent = False
            self.optimizer.eval()
            try:
                yield
            finally:
                self.optimizer.train()  # Undoes eval only up to rounding.
                for parameter, value in zip(self._parameters, training, strict=True):
                    parameter.copy_(value)
                self.consistent = True

    def validate(self, draws: Iterable[SeededBatch]) -> float:
        """The mean loss over all ranks' draws, at fixed noise levels and without loss weighting."""
        with self.evaluating():
            own = [
                flow_loss(self.denoiser, draw.batch, torch.tensor([sigma]), draw.generator).item()
                for draw in draws
                for sigma in _VALIDATION_SIGMAS
            ]
        losses = [loss for share in self.ranks.gather(own) for loss in share]
        return math.fsum(losses) / len(losses)

    def release(self) -> None:
        """Frees the memory now. After a cancel, the traceback refers to this trainer until the next collection."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        with torch.inference_mode(False):
            for parameter in self._parameters:
                parameter.data = parameter.new_empty(0)

    def state(self) -> dict[str, Tensor]:
        return {
            "bad_steps": torch.tensor([self.bad_steps]),
            **{f"weight/{name}": p.detach().to("cpu", copy=True) for name, p in self.adapter.parameters.items()},
            **{f"optimizer/{key}": value for key, value in pack_state(self.optimizer).items()},
        }

    @torch.inference_mode(False)
    def restore(self, step: int, tensors: dict[str, Tensor]) -> None:
        for name, parameter in self.adapter.parameters.items():
            parameter.data.copy_(tensors[f"weight/{name}"])
        unpack_state(self.optimizer, {key.removeprefix("optimizer/"): value for key, value in tensors.items()})
        self.step, self.bad_steps = step, int(tensors["bad_steps"])
