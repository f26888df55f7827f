"""DoRAs and weight differences give what the stock loader gives, and a run never starts from a part of one."""

import json
import os
from dataclasses import replace
from pathlib import Path

import kit
import lora_files
import pytest
import torch
from comfy_server import QUIET, host_command
from safetensors.torch import load_file
from velocities import inputs, output_of

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model

ATOL = 1e-4


@pytest.mark.host
def test_the_stock_loader_agrees(stock_dits, tmp_path):
    ours = {}
    for family, dit in stock_dits.items():
        model = open_model(dit)
        base = output_of(model)
        kit.saved(inputs(model), tmp_path / f"{family}.inputs")
        for name in lora_files.STACKS:
            changed, _ = lora_files.stack(model, name, tmp_path)
            file = tmp_path / f"{family}-{name}.stack"
            file.write_text(json.dumps([(str(lora.path), lora.strength) for lora in changed.loras]))
            ours[file] = output_of(changed)
            assert (ours[file] - base).abs().max() > 500 * ATOL
    script = Path(__file__).with_name("stock_loader_outputs.py")
    kit.run_process(
        *host_command(script), tmp_path, *stock_dits.values(), cwd=tmp_path, env=os.environ | QUIET, timeout=300
    )
    errors = {
        file.stem: (load_file(file.with_suffix(".output"))["velocity"] - own).abs().max().item()
        for file, own in ours.items()
    }
    assert max(errors.values()) < ATOL, errors


@pytest.mark.parametrize(("name", "title"), [("lora-columns", "DoRA"), ("differences", "weight difference")])
def test_a_lora_does_not_start_from_one_and_trains_on_top_of_it(kiln, name, title):
    model, _ = lora_files.stack(kiln.model, name, kiln.folder)
    with pytest.raises(KilnError, match=f"{title}(, which no run can train|: set adapter to dora)"):
        kiln.train(start_from=model.loras[0].path)
    with torch.inference_mode():
        trained = replace(kiln, model=model).train(steps=1, adapter="lokr")
    before, after = trained.of("validation", "validation_loss")
    assert before != after and any(title in line for line in trained.report.engaged.values())


def test_a_run_warns_of_a_damaged_lora_below_it_or_at_its_start(kiln):
    file = kiln.train("first", steps=1).run.lora
    assert not kiln.model.with_lora(file).loras[0].notes
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))
    on_top = replace(kiln, model=kiln.model.with_lora(file)).train("on-top", steps=1)
    for trained in (on_top, kiln.train(steps=1, start_from=file)):
        assert any("SHA-256" in note for note in trained.report.notes)
