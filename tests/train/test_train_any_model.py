"""The cache and the trainer know a model only through `Encoders` and `Trainable`."""

import json
import sys

import kit
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from framekiln.core.train.run.folder import Run

from . import noise_predictor
from .noise_predictor import NoisePredictor, trained


@pytest.fixture
def folder(tmp_path):
    return kit.pictures(tmp_path / "pictures", 7, (32, 32)).parent


def vector(run):
    return torch.cat([value.flatten() for key, value in sorted(load_file(run.lora).items()) if "up" in key])


def test_an_eps_model_caches_trains_previews_and_resumes_without_our_families(folder):
    imported = json.loads(kit.run_process(sys.executable, "-P", noise_predictor.__file__, folder))
    assert not [name for name in imported if name.startswith(("framekiln.core.model", "framekiln.core.families"))]
    assert not {"diffusers", "transformers", "peft"} & set(imported)
    whole, resumed = Run(folder / "whole"), Run(folder / "resumed")
    assert torch.equal(vector(whole), vector(resumed))
    before, after = (event["validation_loss"] for event in whole.events() if event["event"] == "validation")
    assert after < 0.8 * before and whole.recorded()["settings"]["timestep_sampling"] == "uniform"
    assert Image.open(whole.preview(40, 0, ".png")).size == (9, 8)


def test_fp16_gradients_below_its_range_are_not_lost(folder):
    full, half = (
        trained(NoisePredictor(dtype, 1e-3), folder, str(dtype), steps=1) for dtype in (torch.float32, torch.float16)
    )
    norms = [event["gradient_norm"] for run in (full.run, half.run) for event in run.events() if "loss" in event]
    assert norms[1] == pytest.approx(norms[0], rel=0.01) and "loss scaling" in half.report.engaged


def test_an_overflow_of_the_loss_scale_costs_no_step_and_resumes_exactly(folder):
    loud = NoisePredictor(torch.float16, 30)
    whole = trained(loud, folder, "whole", steps=4).run
    trained(loud, folder, "resumed", steps=2)
    assert torch.equal(vector(trained(loud, folder, "resumed", steps=4).run), vector(whole))
    assert sum("loss" in event for event in whole.events()) == 4 and whole.state().read()["loss_scale"] < 2**16
