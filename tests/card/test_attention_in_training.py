"""The attention kernel that a run takes where PyTorch has no flash attention, as on Windows."""

import pytest
from kit import pictures
from stand_in_card import CUDA

from framekiln.core import timing
from framekiln.core.data.load import load_dataset
from framekiln.core.families.opening import open_model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.pipeline.training import Uncached, train_lora
from framekiln.core.settings.dataset import DatasetOptions
from framekiln.core.settings.train import TrainSettings


@pytest.mark.parametrize(("seconds", "kernel"), [(0.5, "cudnn"), (2.0, "efficient")])
def test_it_is_cudnn_unless_that_is_slower_and_stays_so_when_the_run_goes_on(
    card, tmp_path, monkeypatch, seconds, kernel
):
    card.flash, figures = False, iter([1.0, seconds])
    monkeypatch.setattr(timing, "seconds", lambda *_: next(figures))
    model, source = FamilyTrainable(open_model("tiny-anima"), CUDA), pictures(tmp_path / "data", 1)
    data = Uncached(lambda: load_dataset(DatasetOptions(source), model.encoders.media), tmp_path / "cache")
    train_lora(model, data, TrainSettings(1, rank=2, gradient_checkpointing=False), tmp_path / "run")
    with card.counting() as counts:
        train_lora(model, data, TrainSettings(2, rank=2, gradient_checkpointing=False), tmp_path / "run")
    backward = {name: count for name, count in counts.kernels.items() if "attention_backward" in name}
    assert kernel in max(backward, key=backward.get) and max(backward.values()) >= 12
