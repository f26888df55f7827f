from pathlib import Path

import pytest
from kit import cached, pictures, training

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run


def test_a_lora_that_a_loader_holds_open_costs_no_steps(tmp_path, monkeypatch):
    """Windows refuses to replace a file that is mapped, as the stock loader's is."""
    model, real = open_model("tiny-anima"), Path.replace
    cache = cached(model, pictures(tmp_path / "data", 2), tmp_path / "cache")
    held, unbroken = Run(tmp_path / "held/run"), Run(tmp_path / "unbroken/run")

    def run(folder, steps):
        return list(training(model, cache, TrainSettings(steps=steps, rank=2), folder))

    def refuse(source, target):
        if target == held.lora:
            raise PermissionError(13, "Access is denied")
        return real(source, target)

    run(held, 2)
    with monkeypatch.context() as patch, pytest.raises(KilnError, match="whatever has it open"):
        patch.setattr(Path, "replace", refuse)
        run(held, 4)
    assert not [event for event in run(held, 4) if event["event"] == "step"]
    run(unbroken, 4)
    assert held.lora.read_bytes() == unbroken.lora.read_bytes() and not list(held.folder.glob("lora-*"))
