"""Flags that count in epochs or in shares of the run, and become steps once the dataset is known."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..data.types import Dataset
from ..limits import within
from ..settings.train import MAX_STEPS, TrainSettings
from .flags import BY_EPOCHS, flag_of


def add_arguments(group: Any) -> None:
    for name, counted in BY_EPOCHS.items():
        group.add_argument(flag_of(counted), type=int, metavar="N", help=f"{flag_of(name)} in epochs.")
    group.add_argument("--warmup-ratio", type=float, metavar="X", help="--warmup-steps as a share of all steps.")


def in_steps(settings: TrainSettings, args: Namespace, read: Callable[[], Dataset], ranks: int) -> TrainSettings:
    """The dataset is read only if one of these flags needs it."""
    from ..data.batches import steps_per_epoch

    def steps(epochs: int) -> int:
        batches = steps_per_epoch([item for item in read().items if not item.validation])
        return min(MAX_STEPS, epochs * math.ceil(batches / (settings.accumulation * ranks)))

    changes: dict[str, Any] = {}
    for name, counted in BY_EPOCHS.items():
        if epochs := getattr(args, counted):
            within(counted, epochs, 1, MAX_STEPS)
            changes[name] = steps(epochs)
    if args.warmup_ratio:
        within("warmup_ratio", args.warmup_ratio, 0, 1)
        total = steps(settings.epochs) if settings.epochs else settings.steps
        changes["warmup_steps"] = int(args.warmup_ratio * total)
    return replace(settings, **changes)
