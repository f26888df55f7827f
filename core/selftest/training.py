"""A short run of a tiny model from pictures to a LoRA, and the same run continued from its middle."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from ..data.load import load_dataset
from ..demo.lessons import NEW_SHAPE
from ..families.opening import open_model
from ..files import scratch_folder
from ..held import patiently
from ..pipeline.trainable import FamilyTrainable
from ..pipeline.training import Trained, Uncached, train_lora
from ..settings.dataset import DatasetOptions
from ..settings.train import TrainSettings
from ..train.run.events import Event
from ..train.run.folder import LOCK, Run
from ..train.trainable import Trainable
from ..weights.checkpoint import Checkpoint
from .bench import Bench, FaultError, distance

_PICTURES = 4
_STEPS, _MIDDLE = 6, 3
_SETTINGS = TrainSettings(steps=_STEPS, rank=4, save_every=_MIDDLE)
_DRIFT = 0.05
"""Of the LoRA's norm, where a device adds in no fixed order. Losing the optimizer's state costs more."""
_ATTEMPTS = 3


def tiny_anima(bench: Bench) -> None:
    train_and_resume(bench, FamilyTrainable(open_model("tiny-anima"), bench.device))


def train_and_resume(bench: Bench, model: Trainable) -> None:
    """A device counts as deterministic if it repeats a resumed run bit for bit, attempt after attempt."""
    with scratch_folder() as folder:
        NEW_SHAPE.write_dataset(folder / "pictures", _PICTURES)
        options = DatasetOptions(folder / "pictures", batch_size=2)
        data = Uncached(lambda: load_dataset(options, model.encoders.media), folder / "cache")
        tolerance = 0.0
        for attempt in range(bench.size(_ATTEMPTS, 1)):
            whole, first, second = (folder / f"{name}{attempt}" for name in ("whole", "first", "second"))
            expected = _unbroken(bench, model, data, whole, [first, second])
            found = _resumed(bench, model, data, first)
            if not (error := distance(found, expected)):
                break
            if bench.device.type != "cpu" and distance(_resumed(bench, model, data, second), found):
                tolerance = _DRIFT
                break
    bench.figures |= {"error": error, "tolerance": tolerance, "bit_equal": not error}
    if error > tolerance:
        raise FaultError(f"The resumed run's LoRA is off by {error:.2g}, where {tolerance:.2g} is allowed.")
    how = "closely, as this device does not repeat a run bit for bit" if error else "bit for bit"
    bench.figures["outcome"] = f"resumed after {_MIDDLE} of {_STEPS} steps, it matches the unbroken run {how}"


def _unbroken(bench: Bench, model: Trainable, data: Uncached, folder: Path, copies: list[Path]) -> list[Tensor]:
    """The copies are what a kill in the middle would leave. So they have the fast paths that this run chose."""

    def copy(run: Run, event: Event) -> None:
        for target in copies if (event["event"], event["step"]) == ("saved", _MIDDLE) else ():
            shutil.copytree(run.folder, target, ignore=shutil.ignore_patterns(LOCK), copy_function=_copy)

    return _learned(train_lora(model, data, _SETTINGS, folder, bench.progress, on_event=copy))


def _copy(source: str, target: str) -> None:
    patiently(lambda: shutil.copyfile(source, target))


def _resumed(bench: Bench, model: Trainable, data: Uncached, folder: Path) -> list[Tensor]:
    trained = train_lora(model, data, _SETTINGS, folder, bench.progress)
    if (starts := [event["step"] for event in trained.run.events() if event["event"] == "start"]) != [0, _MIDDLE]:
        raise FaultError(f"The run was saved at step {_MIDDLE}, but it went on from step {starts[-1]}.")
    return _learned(trained)


def _learned(trained: Trained) -> list[Tensor]:
    """The factors that start at zero, as one."""
    if (taken := sum(event["event"] == "step" for event in trained.run.events())) != _STEPS:
        raise FaultError(f"Only {taken} of {_STEPS} steps had a finite loss and gradient.")
    lora = Checkpoint.open(trained.lora)
    factors = [lora.read(key).flatten() for key in sorted(lora.tensors) if ".lora_up." in key]
    if not factors or not all(factor.any() for factor in factors):
        raise FaultError("Some of the LoRA's layers learned nothing.")
    return [torch.cat(factors)]
