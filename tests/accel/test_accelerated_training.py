from dataclasses import replace

import pytest
from accelerated import accelerated
from kit import cached, pictures, training

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.model import memory
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run

SETTINGS = TrainSettings(steps=3, rank=2, gradient_checkpointing=False)


@pytest.fixture
def trained(tmp_path):
    cache = cached(open_model("tiny-anima"), pictures(tmp_path / "data", 1), tmp_path / "cache")

    def run(name, settings=SETTINGS, **accel):
        folder, report = Run(tmp_path / name / "run"), Report()
        events = list(training(accelerated(open_model("tiny-anima"), **accel), cache, settings, folder, report))
        return folder.lora.read_bytes(), report, [event["loss"] for event in events if "loss" in event]

    return run


def test_a_tight_budget_offloads_and_checkpoints_and_learns_the_same(trained, monkeypatch):
    roomy = trained("roomy", replace(SETTINGS, gradient_checkpointing=True))[0]
    monkeypatch.setattr(memory, "budget", lambda model, device: 6_500_000)
    lora, report, _ = trained("tight", memory="8GB")
    assert lora == roomy and {"dit offload", "gradient checkpointing", "memory"} <= report.engaged.keys()
    monkeypatch.setattr(memory, "budget", lambda model, device: 1000)
    with pytest.raises(KilnError, match="more than the"):
        trained("hopeless", memory="8GB")


@pytest.mark.parametrize("scheme", ["int8", "fp8_compute", "int4"])
def test_a_lora_learns_on_a_quantized_base(trained, scheme):
    settings = replace(SETTINGS, steps=30, rank=8, learning_rate=4e-3)
    _, report, losses = trained("run", settings, quantize=scheme)
    idle = trained("idle", replace(settings, learning_rate=1e-9), quantize=scheme)[2]
    assert "weights only" in report.engaged["dit quantization"] and sum(losses[-10:]) < sum(idle[-10:])


@pytest.mark.parametrize("adapter", ["lokr", "loha"])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_lokr_and_loha_train_on_quantized_weights(trained, adapter, scheme):
    assert len(trained(scheme, replace(SETTINGS, adapter=adapter), quantize=scheme)[2]) == 3
