"""One optimizer step, validation, and the state that carries a run across a restart."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..families.base import Denoiser
from .adapter import Adapter
from .feed import Draw
from .objective import draw_sigmas, flow_loss, learning_rate
from .settings import TrainSettings

_VALIDATION_SIGMAS = (0.2, 0.5, 0.8)


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradient_norm: float
    epoch: int
    suspects: tuple[Path, ...]
    """If the loss or the gradient was not finite: the items to look at. The step was then skipped."""


class Trainer:
    def __init__(self, denoiser: Denoiser, adapter: Adapter, settings: TrainSettings) -> None:
        self.denoiser, self.adapter, self.settings = denoiser, adapter, settings
        self.optimizer = torch.optim.AdamW(
            adapter.parameters.values(), fused=denoiser.loaded.device.type in ("cpu", "cuda")
        )
        self.step = 0
        self.consistent = True
        """False while the weights are being changed: a state saved then would be of no step at all."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def advance(self, draws: Iterable[Draw]) -> Outcome:
        """Accumulate over the draws and update. An exception from `draws` leaves the last step's state."""
        self.optimizer.zero_grad()
        losses, paths, epoch = [], [], 0
        for draw in draws:
            sigmas = draw_sigmas(len(draw.batch.latents), self.settings, draw.generator)
            loss = flow_loss(self.denoiser, draw.batch, sigmas, draw.generator)
            (loss / self.settings.accumulation).backward()
            losses.append(loss.detach())
            paths.append(draw.batch.paths)
            epoch = draw.epoch
        limit = self.settings.max_grad_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.adapter.parameters.values(), limit, foreach=True).item()
        values = torch.stack(losses).tolist()
        faulty = [batch for batch, value in zip(paths, values, strict=True) if not math.isfinite(value)]
        suspects = faulty or ([] if math.isfinite(norm) else paths)

        self.consistent = False
        if not suspects:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate(self.settings, self.step)
            self.optimizer.step()
        self.step += 1
        self.consistent = True
        self.optimizer.zero_grad()
        return Outcome(sum(values) / len(values), norm, epoch, tuple(path for batch in suspects for path in batch))

    @torch.no_grad()
    def validate(self, draws: Iterable[Draw]) -> float:
        losses = [
            flow_loss(self.denoiser, draw.batch, torch.tensor([sigma]), draw.generator).item()
            for draw in draws
            for sigma in _VALIDATION_SIGMAS
        ]
        return sum(losses) / len(losses)

    def state(self) -> dict[str, Tensor]:
        tensors = {}
        for name, parameter in self.adapter.parameters.items():
            tensors[f"weight/{name}"] = parameter.detach().cpu()
            tensors |= {f"{key}/{name}": value.cpu() for key, value in self.optimizer.state.get(parameter, {}).items()}
        return tensors

    @torch.inference_mode(False)
    def restore(self, step: int, tensors: dict[str, Tensor]) -> None:
        places = {name: place for place, name in enumerate(self.adapter.parameters)}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "weight":
                self.adapter.parameters[name].data.copy_(value)
            else:
                moments.setdefault(places[name], {})[kind] = value.clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.step = step
