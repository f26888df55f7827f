"""A PEFT LoRA on a loaded DiT, for the length of a run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..families.base import Family
from ..weights.lora import kohya_tensors
from .settings import TrainSettings

_NAME = "default"


class Adapter:
    def __init__(self, family: Family, layers: dict[str, Any], alpha: float) -> None:
        self._host_naming = family.parts["dit"].lora_namings[0]
        self._alpha = alpha
        self._pairs = {path: (layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight) for path, layer in layers.items()}
        self.parameters: dict[str, nn.Parameter] = {}
        for path, (down, up) in self._pairs.items():
            self.parameters |= {f"{path}.down": down, f"{path}.up": up}

    def export(self) -> dict[str, Tensor]:
        """As the host's LoRA loader reads it."""
        pairs = {path: (down.detach().cpu(), up.detach().cpu()) for path, (down, up) in self._pairs.items()}
        return kohya_tensors(pairs, self._alpha, self._host_naming)


@contextmanager
def attached(family: Family, dit: nn.Module, settings: TrainSettings, device: torch.device) -> Iterator[Adapter]:
    """Afterwards the DiT has its own layers back, whatever happened."""
    originals = {path: layer for path, layer in dit.named_modules() if re.fullmatch(family.lora_layers, path)}
    try:
        yield _attach(family, dit, list(originals), settings, device)
    finally:
        for path, layer in originals.items():
            dit.set_submodule(path, layer)
        vars(dit).pop("peft_config", None)


@torch.inference_mode(False)
def _attach(family: Family, dit: nn.Module, paths: list[str], settings: TrainSettings, device: torch.device) -> Adapter:
    from peft import LoraConfig, inject_adapter_in_model

    assert settings.rank and settings.alpha
    config = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=family.lora_layers)
    with torch.random.fork_rng(devices=[]):
        inject_adapter_in_model(config, dit, _NAME)
    generator = torch.Generator().manual_seed(settings.seed)
    layers: dict[str, Any] = {path: dit.get_submodule(path) for path in paths}
    for layer in layers.values():
        # In fp32 whatever the base is, and from the run's own seed. Autocast lowers them for the products.
        down, up = layer.lora_A[_NAME], layer.lora_B[_NAME]
        bound = down.in_features**-0.5
        down.weight = nn.Parameter(
            torch.empty(down.weight.shape).uniform_(-bound, bound, generator=generator).to(device)
        )
        up.weight = nn.Parameter(torch.zeros(up.weight.shape, device=device))
        layer.cast_input_dtype_enabled = False
    return Adapter(family, layers, settings.alpha)
