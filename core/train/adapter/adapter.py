"""A PEFT adapter on a loaded DiT, for the length of a run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...model.base import Family
from ...settings.train import TrainSettings
from ...weights.lora import host_modules, kohya_tensors
from .layers import chosen_layers

_NAME = "default"
_ZERO = ("up", "lokr_w2", "lokr_w2_a", "hada_w2_a")
"""One factor of each kind starts at zero, so that training starts from the base model."""


class Adapter:
    def __init__(self, family: Family, layers: dict[str, dict[str, nn.Parameter]], settings: TrainSettings) -> None:
        assert settings.alpha and settings.rank
        self.kind, self.alpha, self.rank = settings.adapter, settings.alpha, settings.rank
        self.layers = layers
        """Each layer's factors. Layers that the host fuses share LoKr's right matrix."""
        self._host_naming = family.parts["dit"].lora_namings[0]
        names = {factor: f"{path}.{name}" for path, factors in layers.items() for name, factor in factors.items()}
        self.parameters = {name: factor for factor, name in names.items()}

    def export(self) -> dict[str, Tensor]:
        """As the host's LoRA loader reads it. Later steps don't change it."""
        layers = {
            path: {name: factor.detach().to("cpu", copy=True) for name, factor in factors.items()}
            for path, factors in self.layers.items()
        }
        return kohya_tensors(layers, self.alpha, self.rank, self._host_naming)


@contextmanager
def attached(family: Family, dit: nn.Module, settings: TrainSettings, device: torch.device) -> Iterator[Adapter]:
    """Afterwards the DiT has its own layers back, whatever happened."""
    originals = {path: dit.get_submodule(path) for path in chosen_layers(family, dit, settings)}
    try:
        yield _attach(family, dit, list(originals), settings, device)
    finally:
        for path, layer in originals.items():
            dit.set_submodule(path, layer)
        vars(dit).pop("peft_config", None)


@torch.inference_mode(False)
def _attach(family: Family, dit: nn.Module, paths: list[str], settings: TrainSettings, device: torch.device) -> Adapter:
    from peft import inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        inject_adapter_in_model(_config(settings, "|".join(map(re.escape, paths))), dit, _NAME)
    modules = host_modules(paths, family.parts["dit"].lora_namings[0])
    first_of = {path: members[0] for members in modules.values() for path in members}
    generator = torch.Generator().manual_seed(settings.seed)
    made: dict[tuple[str, str], nn.Parameter] = {}
    layers: dict[str, dict[str, nn.Parameter]] = {path: {} for path in paths}
    for path in paths:
        layer: Any = dit.get_submodule(path)
        layer.cast_input_dtype_enabled = False
        layer.training = False  # It has no dropout, and would still draw from the process's generator for it.
        if settings.adapter == "lora":
            parts = layer.base_layer, layer.lora_A[_NAME], layer.lora_B[_NAME]
            layer.forward = partial(_update_first, *parts, layer.scaling[_NAME])
        else:
            layer.register_forward_pre_hook(_lowered)
        # In fp32 whatever the base is, and from the run's own seed. Autocast lowers them for the products.
        for name, (holder, attribute) in _slots(layer, settings.adapter).items():
            key = (first_of[path] if name.startswith("lokr_w2") else path, name)
            if key not in made:
                made[key] = nn.Parameter(_initial(name, getattr(holder, attribute).shape, generator).to(device))
            holder.register_parameter(attribute, made[key])
            layers[path][name] = made[key]
    return Adapter(family, layers, settings)


def _update_first(base: nn.Module, down: nn.Module, up: nn.Module, scale: float, x: Tensor) -> Tensor:
    """PEFT's sum in a cheaper order: scaled while narrow, and with the base last, where checkpointing can skip it."""
    update = up(down(x) * scale)
    result = base(x)
    return result + update.to(result.dtype)


def _lowered(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """LoKr and LoHa answer in their input's type. After a norm under CUDA's autocast that is fp32, and it spreads."""
    kind = inputs[0].device.type
    return (inputs[0].to(torch.get_autocast_dtype(kind)), *inputs[1:]) if torch.is_autocast_enabled(kind) else inputs


def _config(settings: TrainSettings, targets: str) -> Any:
    from peft import LoHaConfig, LoKrConfig, LoraConfig

    shared = {"r": settings.rank, "target_modules": targets}
    if settings.adapter == "lokr":
        return LoKrConfig(alpha=settings.alpha, decompose_factor=settings.lokr_factor or -1, **shared)
    if settings.adapter == "loha":
        return LoHaConfig(alpha=settings.alpha, **shared)
    return LoraConfig(lora_alpha=settings.alpha, **shared)


def _slots(layer: Any, kind: str) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute under which PEFT keeps each factor."""
    if kind == "lora":
        return {"down": (layer.lora_A[_NAME], "weight"), "up": (layer.lora_B[_NAME], "weight")}
    return {name: (holder, _NAME) for name in layer.adapter_layer_names if _NAME in (holder := getattr(layer, name))}


def _initial(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """LoKr's left matrix and LoHa's first product have entries of variance 1, so all kinds take a LoRA's rate."""
    if name in _ZERO:
        return torch.zeros(shape)
    bound = {"lokr_w1": 3**0.5, "hada_w1_b": 3**0.5, "hada_w1_a": (3 / shape[1]) ** 0.5}.get(name, shape[1] ** -0.5)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
