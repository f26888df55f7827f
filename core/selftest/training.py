"""A short run of a tiny model from pictures to a LoRA, whole and with a cancel in the middle."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..data.load import load_dataset
from ..demo.lessons import NEW_SHAPE
from ..families.opening import open_model
from ..files import scratch_folder
from ..pipeline.trainable import FamilyTrainable
from ..pipeline.training import Trained, Uncached, train_lora
from ..settings.dataset import DatasetOptions
from ..settings.train import TrainSettings
from ..train.trainable import Trainable
from ..weights.checkpoint import Checkpoint
from .bench import Bench, FaultError, distance

_PICTURES = 4
_STEPS, _STOP = 6, 3
_SETTINGS = TrainSettings(steps=_STEPS, rank=4, save_every=0)
_DRIFT = 0.1
"""Of the LoRA's norm, where a device adds in no fixed order. Losing the optimizer's state costs more."""


class _Stop(BaseException):
    """As a cancel is."""


def tiny_anima(bench: Bench) -> None:
    train_and_resume(bench, FamilyTrainable(open_model("tiny-anima"), bench.device))


def train_and_resume(bench: Bench, model: Trainable) -> None:
    with scratch_folder() as folder:
        NEW_SHAPE.write_dataset(folder / "pictures", _PICTURES)
        options = DatasetOptions(folder / "pictures", batch_size=2)
        data = Uncached(lambda: load_dataset(options, model.encoders.media), folder / "cache")

        def whole(name: str) -> list[Tensor]:
            return _learned(train_lora(model, data, _SETTINGS, folder / name, bench.progress))

        def resumed(name: str) -> list[Tensor]:
            return _learned(_resumed(bench, model, data, folder / name))

        _require_same(bench, whole, resumed)


def _resumed(bench: Bench, model: Trainable, data: Uncached, folder: Path) -> Trained:
    def stopping(stage: str, done: int, total: int) -> None:
        bench.progress(stage, done, total)
        if (stage, done) == ("Training", _STOP):
            raise _Stop

    with suppress(_Stop):
        train_lora(model, data, _SETTINGS, folder, stopping)
    trained = train_lora(model, data, _SETTINGS, folder, bench.progress)
    if (starts := [event["step"] for event in trained.run.events() if event["event"] == "start"]) != [0, _STOP]:
        raise FaultError(f"The run was cancelled at step {_STOP}, but it started at the steps {starts}.")
    return trained


def _learned(trained: Trained) -> list[Tensor]:
    """The factors that start at zero, as one."""
    if (taken := sum(event["event"] == "step" for event in trained.run.events())) != _STEPS:
        raise FaultError(f"Only {taken} of {_STEPS} steps had a finite loss and gradient.")
    lora = Checkpoint.open(trained.lora)
    factors = [lora.read(key).flatten() for key in sorted(lora.tensors) if ".lora_up." in key]
    if not factors or not all(factor.any() for factor in factors):
        raise FaultError("Some of the LoRA's layers learned nothing.")
    return [torch.cat(factors)]


def _require_same(bench: Bench, whole: Callable[[str], list[Tensor]], resumed: Callable[[str], list[Tensor]]) -> None:
    """A device counts as deterministic if both runs repeat bit for bit."""
    expected, found = whole("whole"), resumed("resumed")
    error = distance(found, expected)
    exact = not error or bench.device.type == "cpu"
    exact = exact or not (distance(whole("whole again"), expected) or distance(resumed("resumed again"), found))
    tolerance = 0.0 if exact else _DRIFT
    bench.figures |= {"error": error, "tolerance": tolerance, "bit_equal": not error}
    if error > tolerance:
        raise FaultError(f"The resumed run's LoRA is off by {error:.2g}, where {tolerance:.2g} is allowed.")
    how = "bit for bit" if exact else "closely, as this device does not repeat a run bit for bit"
    bench.figures["outcome"] = f"{_STEPS} steps with a cancel after {_STOP} match an unbroken run {how}"
