"""Optimizers from libraries, and their state as plain tensors."""

import importlib
import inspect
import json
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import KilnError, brief
from ..patching import patched
from ..settings.optimizer_args import is_number, parse_arguments
from ..settings.train import TrainSettings

_CLASSES = {
    "adamw": ("torch.optim", "AdamW", "torch"),
    "adamw8bit": ("bitsandbytes.optim", "AdamW8bit", "bitsandbytes"),
    "prodigy": ("prodigyopt", "Prodigy", "prodigyopt"),
    "schedulefree": ("schedulefree", "AdamWScheduleFree", "schedulefree"),
    "muon": ("torch.optim", "Muon", "torch"),
}
_LAYOUT = "layout"
_WITHHELD = {"params", "lr", "maximize", "fused", "foreach", "capturable", "differentiable"}
_WITHHELD |= {"args", "optim_bits", "is_paged", "fsdp_in_use"}
"""They are about where and how a step runs, which the trainer decides."""
_OF_THIS_START = ("fused", "weight_decay", "safeguard_warmup")
"""They follow the device and the settings, which may be other ones than when a state was saved."""
_TRIAL_STEPS = 2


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


def check_optimizer(settings: TrainSettings, device: torch.device) -> None:
    """Libraries check few of their arguments, and some only in a step. So the arguments are tried on a small matrix."""
    if not _arguments(settings):
        return
    try:
        with torch.inference_mode(False):
            weight = nn.Parameter(torch.ones(4, 4, device=device))
            optimizer = make_optimizer([weight], settings, device)
            for _ in range(_TRIAL_STEPS):
                weight.grad = torch.eye(4, device=device)  # With zeros, as an adapter's first gradient has.
                optimizer.step()
        fault = "" if weight.isfinite().all() else "the weights become NaN"
    except (ValueError, TypeError, ArithmeticError, AssertionError, RuntimeError) as error:
        fault = brief(error)
    if fault:
        raise KilnError(
            f"{settings.optimizer} cannot step with {settings.optimizer_args} ({fault}): correct optimizer_args."
        )


def _arguments(settings: TrainSettings) -> dict[str, Any]:
    """`optimizer_args`, each of the kind that the library's default has."""
    signature = inspect.signature(optimizer_class(settings.optimizer)).parameters
    defaults = {name: p.default for name, p in signature.items() if name not in _WITHHELD and p.default is not p.empty}
    takes = f"{settings.optimizer} takes {', '.join(sorted(defaults))}"
    arguments = parse_arguments(settings.optimizer_args)
    for name, value in arguments.items():
        if name not in defaults:
            remedy = "set learning_rate instead" if name == "lr" else "correct it or leave it out"
            raise KilnError(f"optimizer_args has {name[:40]}, but {takes}: {remedy}.")
        if wanted := _wanted(name, value, defaults[name]):
            raise KilnError(f"optimizer_args gives {name} as {value}: give {wanted} ({takes}).")
    return {name: tuple(map(float, value)) if isinstance(value, tuple) else value for name, value in arguments.items()}


def _wanted(name: str, value: Any, default: Any) -> str | None:
    """In words, if `value` is something else."""
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "True or False"
    if isinstance(default, int | float):
        return None if is_number(value) else "a number"
    if isinstance(default, tuple):
        if not isinstance(value, tuple) or len(value) != len(default):
            return f"{len(default)} numbers, such as {','.join(map(str, default))}"
        if name == "betas" and not all(0 <= beta < 1 for beta in value):
            return "numbers from 0 to below 1"
    return None


def make_optimizer(parameters: Iterable[nn.Parameter], settings: TrainSettings, device: torch.device) -> Any:
    extras: dict[str, dict[str, Any]] = {
        "adamw": {"fused": _has_fused_adamw(device)},
        "prodigy": {"use_bias_correction": True, "safeguard_warmup": settings.warmup_steps > 0},
        "muon": {"adjust_lr_fn": "match_rms_adamw"},
    }
    options = extras.get(settings.optimizer, {}) | {"weight_decay": settings.weight_decay} | _arguments(settings)
    if settings.learning_rate:
        options["lr"] = settings.learning_rate
    optimizer = optimizer_class(settings.optimizer)(list(parameters), **options)
    if averages(optimizer):
        optimizer.train()
    return optimizer


@cache
def _has_fused_adamw(device: torch.device) -> bool:
    """On Apple's and Intel's GPUs that depends on PyTorch's version and on the chip, so it is tried."""
    if device.type in ("cpu", "cuda"):
        return True
    weight = nn.Parameter(torch.ones(4, device=device))
    weight.grad = torch.ones_like(weight)
    try:
        torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True).step()
    except RuntimeError:
        return False
    return bool((weight - 0.5).abs().max() < 1e-3)


def can_skip_on_device(optimizer: Any, device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and bool(optimizer.defaults.get("fused"))


def step_unless(optimizer: Any, skip: Tensor) -> None:
    """The fused kernel reads the flag, as it reads a GradScaler's, so the host need not know it yet."""
    with patched(optimizer, found_inf=skip.float()):
        optimizer.step()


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
        saved.update({name: group[name] for name in _OF_THIS_START if name in group})
    optimizer.load_state_dict(state)
