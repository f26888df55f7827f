"""A plain diffusers + PEFT training step, on the same LoRA as ours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from harness import DEVICE
from models import DTYPE
from torch import Tensor, nn

from framekiln.core.model.base import Loaded
from framekiln.core.model.model import Model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.adapter.adapter import Adapter

TOLERANCE = 1e-4 if torch.float32 == DTYPE else 5e-2
"""Relative error between two exact paths."""
RANK = 32


@contextmanager
def twin_loras(model: Model, loaded: Loaded, stock: Any) -> Iterator[tuple[list[nn.Parameter], list[nn.Parameter]]]:
    """Ours and theirs, in one order and with equal, non-zero values. Both sides checkpoint every block."""
    from peft import LoraConfig

    stock.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=model.family.lora_layers))
    stock.enable_gradient_checkpointing()
    settings = TrainSettings(rank=RANK, alpha=RANK).filled(model.defaults)
    adapter = Adapter(FamilyTrainable(model, DEVICE).layers(), settings, DEVICE)
    with adapter.attached(loaded.nets["dit"]):
        ours, theirs = [], []
        for path, factors in adapter.layers.items():
            layer = stock.get_submodule(path)
            for factor, twin in ((factors["down"], layer.lora_A["default"]), (factors["up"], layer.lora_B["default"])):
                factor.data.normal_(std=0.01)
                twin.weight = nn.Parameter(factor.detach().clone())
                ours.append(factor)
                theirs.append(twin.weight)
        yield ours, theirs


def gradients(forward: Callable[[], Tensor], target: Tensor, weights: Sequence[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """The loss, and all gradients as one vector."""
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=torch.float32 != DTYPE):
        loss = (forward().float() - target).square().mean()
    found = torch.autograd.grad(loss, list(weights), allow_unused=True, materialize_grads=True)
    return loss.detach(), torch.cat([gradient.flatten() for gradient in found])
