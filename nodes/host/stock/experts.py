"""Two experts, as Wan 2.2 has: one after the other, each in a run folder of its own and on its own noise levels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ....core.errors import KilnError
from ....core.settings.stock import EXPERT_SUFFIXES
from ....core.settings.train import TrainSettings
from ....core.train.run.folder import Run
from .model import Partner, StockModel
from .trainable import StockTrainable

if TYPE_CHECKING:
    from ....core.pipeline.training import Trained

Train = Callable[[StockTrainable, TrainSettings, str], "Trained"]
"""The last argument is a suffix for the run's name."""


def train_stock(model: StockTrainable, settings: TrainSettings, train: Train, files: bool = True) -> list["Trained"]:
    """One run, or one for each expert. Without `files` the data is a graph's, whose conditioning decides the task."""
    stock = model.stock
    runs = train_experts(model, settings, train) if stock.low_noise else [train(model, settings, "")]
    if files and settings.task == "text" != stock.task:
        runs[0].report.note(f"{stock.title} was trained without start frames: set task to image-to-video for those.")
    return runs


def train_experts(pair: StockTrainable, settings: TrainSettings, train: Train) -> list["Trained"]:
    """High noise first. Previews go through both, and so the second's show the first's finished LoRA."""
    stock = pair.stock
    stock.check()
    if settings.start_from:
        raise KilnError("start_from names one file, but there are two experts: apply each LoRA with Load LoRA instead.")
    boundary = stock.boundary or stock.recipe.boundary
    high, low = (replace(stock, patcher=patcher, low_noise=None) for patcher in (stock.patcher, stock.low_noise))
    high_checkpoint, low_checkpoint = _both_checkpoints(settings.fork_from) if settings.fork_from else (None, None)
    above = replace(settings, cut_below=max(settings.cut_below, boundary), fork_from=high_checkpoint)
    below = replace(settings, cut_above=min(settings.cut_above, boundary), fork_from=low_checkpoint)

    def trainable(expert: StockModel, other: StockModel, high_noise: bool) -> StockTrainable:
        partner = Partner(other.patcher, boundary / 1000, goes_first=not high_noise)
        return StockTrainable(replace(pair.encoders, stock=replace(expert, partner=partner)))

    trainable(low, high, False).check()
    first = train(trainable(high, low, True), above, EXPERT_SUFFIXES[0])
    second = train(trainable(low, high.with_lora(first.lora), False), below, EXPERT_SUFFIXES[1])
    return [first, second]


def _both_checkpoints(checkpoint: Path) -> list[Path]:
    """Either expert's stands for the file of the same name in the other's run too."""
    run = Run.holding(checkpoint.absolute())
    inside, files = run.relative(checkpoint.absolute()), []
    for own in EXPERT_SUFFIXES:
        name, found, number = run.folder.name.rpartition(own)
        if found:
            files = [run.folder.with_name(name + suffix + number) / inside for suffix in EXPERT_SUFFIXES]
    if not files or not all(map(Path.is_file, files)):
        raise KilnError(f"{checkpoint} is not a checkpoint that both experts' runs have: choose one that is.")
    return files
