"""Optimizers from libraries, and their state as plain tensors."""

import importlib
import json
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import KilnError
from ..settings.train import TrainSettings

_CLASSES = {
    "adamw": ("torch.optim", "AdamW", "torch"),
    "adamw8bit": ("bitsandbytes.optim", "AdamW8bit", "bitsandbytes"),
    "prodigy": ("prodigyopt", "Prodigy", "prodigyopt"),
    "schedulefree": ("schedulefree", "AdamWScheduleFree", "schedulefree"),
    "muon": ("torch.optim", "Muon", "torch"),
}
_LAYOUT = "layout"


def optimizer_class(name: str) -> Any:
    module, attribute, package = _CLASSES[name]
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, RuntimeError, OSError) as error:
        remedy = (
            f'run "{sys.executable}" -m pip install --upgrade {package}' if package != "torch" else "update PyTorch"
        )
        raise KilnError(
            f"The optimizer {name} needs {module}.{attribute}, which is missing or fails to import: {remedy}, "
            "or choose adamw."
        ) from error


def make_optimizer(parameters: Iterable[nn.Parameter], settings: TrainSettings, device: torch.device) -> Any:
    extras: dict[str, dict[str, Any]] = {
        "adamw": {"fused": device.type in ("cpu", "cuda")},
        "prodigy": {"use_bias_correction": True, "safeguard_warmup": settings.warmup_steps > 0},
        "muon": {"adjust_lr_fn": "match_rms_adamw"},
    }
    options = extras.get(settings.optimizer, {}) | {"weight_decay": settings.weight_decay}
    if settings.learning_rate:
        options["lr"] = settings.learning_rate
    optimizer = optimizer_class(settings.optimizer)(list(parameters), **options)
    if averages(optimizer):
        optimizer.train()
    return optimizer


def averages(optimizer: Any) -> bool:
    """Whether it trains at one point and is evaluated at another."""
    return hasattr(optimizer, "eval")


def pack_state(optimizer: Any) -> dict[str, Tensor]:
    """The tensors of its state dict by number, and all the rest as JSON that refers to them."""
    tensors: dict[str, Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[key, pack(entry)] for key, entry in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [pack(entry) for entry in value]}
        return [pack(entry) for entry in value] if isinstance(value, list) else value

    layout = bytearray(json.dumps(pack(optimizer.state_dict())).encode())
    return tensors | {_LAYOUT: torch.frombuffer(layout, dtype=torch.uint8)}


def unpack_state(optimizer: Any, tensors: dict[str, Tensor]) -> None:
    def unpack(tagged: dict[str, Any]) -> Any:
        ((tag, value),) = tagged.items()
        return tensors[value].clone() if tag == "tensor" else dict(value) if tag == "dict" else tuple(value)

    state = json.loads(tensors[_LAYOUT].numpy().tobytes(), object_hook=unpack)
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        if "fused" in group:
            saved["fused"] = group["fused"]  # It follows the device, which may be another one now.
    optimizer.load_state_dict(state)
