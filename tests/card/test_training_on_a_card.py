"""Both kinds of model train, resume and preview on a card, and leave nothing on it."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import stand_in_card
from accelerated import accelerated
from card_runs import check_training
from comfy_server import COMFYUI, QUIET
from kit import pictures, run_process
from stand_in_card import CUDA

from framekiln.core.accel import residency
from framekiln.core.families.opening import open_model
from framekiln.core.pipeline.trainable import FamilyTrainable

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "offloaded"), [("tiny-anima", 0), ("tiny-hunyuan15", 2)])
def test_our_families(name, offloaded, tmp_path):
    model = FamilyTrainable(accelerated(open_model(name), offload_blocks=offloaded), CUDA)
    report = check_training(model, pictures(tmp_path / "data", 2), tmp_path, partial(residency.evict, CUDA))
    assert "on cuda:0" in report.engaged["precision"] and ("dit offload" in report.engaged) == bool(offloaded)


@pytest.mark.skipif(not (COMFYUI / "main.py").exists(), reason="no ComfyUI: set COMFYUI_PATH")
def test_a_stock_model_resident_and_in_fp8_streamed_from_ram(tmp_path):
    paths = [str(Path(stand_in_card.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | QUIET | {"PYTHONPATH": os.pathsep.join(paths)}
    flags = [pictures(tmp_path / "data", 2), tmp_path, *["--stand-in-card"] * bool(stand_in_card.installed())]
    printed = run_process(sys.executable, "-P", Path(__file__).with_name("stock_on_a_card.py"), *flags, env=environment)
    engaged = json.loads(printed.splitlines()[-1])
    for name, lines in engaged.items():
        assert "on cuda:0" in lines["precision"] and lines["gradient self-check"].startswith("passed")
        assert ("from RAM" in lines["memory"]) == (name == "streamed")
    assert "float8_e4m3fn" in engaged["streamed"]["model"]
