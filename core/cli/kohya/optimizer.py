"""The keys of the optimizer and of the learning rate over time."""

import math
import shlex
from typing import Any

from ...settings.train import MAX_STEPS
from .keys import SAME_THERE, Keys, arguments, number, parser_of

_DEFAULT_RATE = 2e-6
_OPTIMIZERS = {
    "adamw": "adamw",
    "adamw8bit": "adamw8bit",
    "prodigy": "prodigy",
    "adamwschedulefree": "schedulefree",
    # Paging changes only where the state lies.
    "pagedadamw": "adamw",
    "pagedadamw32bit": "adamw",
    "pagedadamw8bit": "adamw8bit",
}
_LIBRARY_DEFAULTS = {
    "prodigy": {"weight_decay": "0", "use_bias_correction": "False", "safeguard_warmup": "False"},
    "schedulefree": {"weight_decay": "0"},
}
"""The trainers leave them alone, and we have others."""
_SCHEDULES = {
    **{name: name for name in ("constant", "linear", "cosine", "cosine_with_restarts")},
    "constant_with_warmup": "constant",
    "polynomial": "linear",
}
_NEAREST_SCHEDULES = {"cosine_with_min_lr": "cosine", "cosine_warmup_with_min_lr": "cosine", "rex": "linear"}


def translate(keys: Keys) -> None:
    name = keys.take("optimizer_type", default="AdamW").strip().rpartition(".")[2]
    name = "AdamW8bit" if keys.switch("use_8bit_adam") else "Lion" if keys.switch("use_lion_optimizer") else name
    optimizer = _OPTIMIZERS.get(name.lower())
    given = keys.take("optimizer_args", arguments, {})
    chosen = str(keys.passed("optimizer") or optimizer or _nearest(name))
    keys.flags["optimizer"] = chosen
    if optimizer and optimizer.removesuffix("8bit") == chosen.removesuffix("8bit"):
        _arguments(keys, _LIBRARY_DEFAULTS.get(optimizer, {}) | given)
        _rate(keys)
    else:
        if not keys.passed("optimizer"):
            keys.unused["optimizer_type"] = f"{name[:40]} is not offered, so {chosen} trains"
        if given:
            keys.unused["optimizer_args"] = f"they are for {name[:40]}"
        if chosen.startswith("adamw") and _has_adamws_scale(name, given):
            _rate(keys)
        else:
            keys.drop(
                f"a rate for {name[:40]} does not suit {chosen}, so the default applies", "learning_rate", "unet_lr"
            )
    keys.move("max_grad_norm", "max_grad_norm")
    keys.move("gradient_accumulation_steps", "accumulation")
    if chosen == "schedulefree":
        keys.drop(SAME_THERE, "lr_scheduler", "lr_warmup_steps")
    else:
        _schedule(keys)


def _nearest(name: str) -> str:
    """Those that find their own rate have Prodigy for a successor."""
    name = name.lower()
    if name.startswith(("dadapt", "prodigy")):
        return "prodigy"
    return "schedulefree" if name.endswith("schedulefree") else "adamw"


def _has_adamws_scale(name: str, given: dict[str, str]) -> bool:
    """Adafactor has once both of its own scalings are off."""
    if name.lower() == "adafactor":
        return given.get("relative_step") == given.get("scale_parameter") == "False"
    return name.lower() in ("adam", "adam8bit")


def _arguments(keys: Keys, given: dict[str, str]) -> None:
    if "weight_decay" in given:
        keys.flags["weight_decay"] = given.pop("weight_decay")
    keys.flags["optimizer_args"] = shlex.join(f"{name}={value}" for name, value in given.items())


def _rate(keys: Keys) -> None:
    if keys.has("unet_lr"):
        keys.move("unet_lr", "learning_rate")
        if keys.take("learning_rate", number(0, math.inf)) not in (None, keys.flags["learning_rate"]):
            keys.unused["learning_rate"] = "unet_lr takes its place, as it does there"
    else:
        keys.move("learning_rate", "learning_rate", _DEFAULT_RATE)


def _schedule(keys: Keys) -> None:
    name = keys.take("lr_scheduler", default="constant").strip().lower()
    keys.flags["schedule"] = schedule = _SCHEDULES.get(name) or _NEAREST_SCHEDULES.get(name, "constant")
    if name not in _SCHEDULES:
        keys.unused["lr_scheduler"] = f"{name[:40]} is not offered, so the schedule is {schedule}"
    if name == "polynomial" and keys.take("lr_scheduler_power", number(0, math.inf), 1) != 1:
        keys.unused["lr_scheduler_power"] = "the rate falls in a straight line"
    if schedule == "cosine_with_restarts":
        keys.move("lr_scheduler_num_cycles", "schedule_cycles", 1)
    warmup = keys.take("lr_warmup_steps", _steps_or_share, 0)
    keys.flags["warmup_ratio" if 0 < warmup < 1 else "warmup_steps"] = warmup


def _steps_or_share(value: Any) -> float:
    if isinstance(value, str) and value.endswith("%"):
        return number(0, 99)(value[:-1]) / 100
    amount = number(0, MAX_STEPS)(value)
    return amount if amount < 1 else parser_of("warmup_steps")(amount)
