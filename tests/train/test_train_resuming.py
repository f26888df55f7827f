"""A run that stops and goes on is the run that never stopped."""

import errno
import json
import signal
from dataclasses import replace
from pathlib import Path

import kit
import pytest
import torch

from framekiln.core.cli.main import main
from framekiln.core.errors import KilnError
from framekiln.core.settings.accel import AccelSettings
from framekiln.core.settings.train import OPTIMIZERS
from framekiln.core.train.run.folder import Run
from framekiln.core.train.run.lock import locked

PACKAGES = {"adamw8bit": "bitsandbytes", "prodigy": "prodigyopt", "schedulefree": "schedulefree"}


def break_renames(monkeypatch, error, name, allowed=0):
    """Writing a file of this name fails, after `allowed` times that it works."""
    rename, calls = Path.replace, []

    def failing(partial, target):
        calls.extend([target] if target.name == name else [])
        if len(calls) > allowed and (target.name == name or not isinstance(error, OSError)):
            raise error
        return rename(partial, target)

    monkeypatch.setattr(Path, "replace", failing)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_resume_is_exact_mid_epoch_and_mid_accumulation(kiln, optimizer, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip(PACKAGES.get(optimizer, "torch"))
    # At rank 32 the matrices are large enough for bitsandbytes to keep their moments in 8 bits.
    settings = {"steps": 6, "accumulation": 2, "optimizer": optimizer, "rank": 32, "blocks": "4-5", "warmup_steps": 3}
    settings |= {"caption_dropout": 0.3, "schedule": "constant" if optimizer == "schedulefree" else "cosine"}
    whole = kiln.train("whole/run", **settings)
    assert whole.of("step", "epoch") == [0, 0, 1, 1, 1, 2]
    for step in (2, 4):
        assert kiln.cancel(at=step, calls=2, **settings).run.saved_step() == step
    pieces = kiln.train(**settings)
    assert pieces.run.lora.read_bytes() == whole.run.lora.read_bytes()
    for field in ("step", "loss", "learning_rate", "gradient_norm"):
        assert pieces.of("step", field) == whole.of("step", field)
    assert all(value.any() for value in whole.tensors.values())


@pytest.mark.parametrize("adapter", ["lokr", "loha"])
def test_resume_is_exact_for_the_other_adapters(kiln, adapter):
    kiln.cancel(at=2, adapter=adapter)
    assert kiln.train(adapter=adapter).distance(kiln.train("whole", adapter=adapter)) == 0


def test_a_finished_run_rests_until_its_steps_are_raised(kiln):
    first = kiln.train(steps=2).run.lora.read_bytes()
    again = kiln.train(steps=2)
    assert not again.events and "already reached step 2" in again.report.notes[0]
    assert again.run.lora.read_bytes() == first
    assert kiln.train(steps=4, save_every=1, gradient_checkpointing=True).distance(kiln.train("whole", steps=4)) == 0


def test_a_cancel_saves_and_says_so(kiln):
    stopped = kiln.cancel(at=2)
    assert [(event["event"], event["step"]) for event in stopped.events[-2:]] == [("saved", 2), ("end", 2)]
    assert stopped.events[-1]["outcome"] == "cancelled" and stopped.events == stopped.run.events()
    assert stopped.distance(kiln.train("short", steps=2)) == 0


def test_closing_the_events_saves(kiln):
    events = kiln.start()
    next(event for event in events if event["step"] == 2)
    events.close()
    assert Run(kiln.folder / "run").saved_step() == 2


def test_a_run_stopped_among_its_last_chores_catches_up(kiln):
    settings = {"save_every": 3, "preview_prompts": ("a red circle",), "preview_steps": 1}
    assert kiln.cancel(at=3, **settings).run.saved_step() == 3
    done, whole = kiln.train(**settings), kiln.train("whole", **settings)
    assert done.of("validation") == whole.of("validation") and done.of("preview", "step") == [0, 3]
    assert done.run.checkpoints() == [3] and done.distance(whole) == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rank": 8}, r"rank 4 \(now 8\)"),
        ({"adapter": "loha"}, r"adapter lora \(now loha\)"),
        ({"optimizer": "muon"}, r"optimizer adamw \(now muon\)"),
        ({"layers": "mlp"}, r"layers unset \(now mlp\)"),
        ({"seed": 1}, r"seed 0 \(now 1\)"),
        ({"steps": 1}, "already at step 2"),
    ],
)
def test_other_settings_are_refused_by_name(kiln, change, words):
    run = kiln.train(steps=2).run
    before = {file: file.read_bytes() for file in run.folder.glob("[!.]*.*")}
    with pytest.raises(KilnError, match=words):
        kiln.train(**change)
    assert {file: file.read_bytes() for file in before} == before


def test_another_model_or_other_data_is_refused(kiln, source):
    run = kiln.train(steps=1).run
    with pytest.raises(KilnError, match=r"the model tiny-anima .*other weights"):
        replace(kiln, model=kiln.model.with_lora(run.lora)).train()
    (source / "0.txt").write_text("a blue square")
    edited = kiln.on(source, resolution=32, validation_split=0.3)
    with pytest.raises(KilnError, match="other data"):
        edited.train()


def test_a_run_that_took_no_step_takes_any_settings(kiln):
    kiln.cancel(at=0, rank=2)
    assert kiln.train(steps=1).of("start", "steps") == [1]


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("resume.state", lambda data: data[:-9], "is damaged"),
        ("resume.state", lambda data: data[:-9000] + bytes(8) + data[-8992:], "is damaged"),
        ("resume.state", None, "is gone"),
        ("settings.json", lambda data: data[:20], "is damaged"),
        ("settings.json", lambda data: json.dumps(json.loads(data) | {"model": 3}).encode(), "is damaged"),
        ("settings.json", lambda data: json.dumps(json.loads(data) | {"format": 99}).encode(), "newer Framekiln"),
        ("settings.json", None, "not part of a run"),
    ],
)
def test_a_damaged_run_is_named_and_its_lora_kept(kiln, name, damage, words):
    run = kiln.train(steps=1).run
    file, lora = run.folder / name, run.lora.read_bytes()
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(KilnError, match=words):
        kiln.train()
    assert run.lora.read_bytes() == lora


def test_a_cut_log_line_and_a_deleted_lora_are_made_good(kiln):
    run = kiln.train().run
    lora = run.lora.read_bytes()
    run.lora.unlink()
    with (run.folder / "events.jsonl").open("a") as log:
        log.write('{"event": "step", "step": 1, "loss": NaN}\n{"event": "st')
    assert kiln.train().of("step", "step") == [1, 2, 3] and run.lora.read_bytes() == lora


def test_one_run_has_one_trainer(kiln):
    with locked(Run(kiln.folder / "run")), pytest.raises(KilnError, match="another process"):
        kiln.train()


@pytest.mark.parametrize("name", ["lora.safetensors", "resume.state"])
def test_a_full_disk_keeps_the_previous_checkpoint(kiln, monkeypatch, name):
    run = kiln.train(steps=1, save_every=1).run
    first = run.checkpoint(1).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KilnError, match=f"Cannot write .*{name} .*No space"):
        break_renames(patch, OSError(errno.ENOSPC, "No space left on device"), name)
        kiln.train(save_every=1, keep_last=1)
    assert run.saved_step() == 1 and run.checkpoint(1).read_bytes() == first
    assert not list(run.folder.rglob("*.partial"))
    assert kiln.train(steps=1).distance(kiln.train("one", steps=1)) == 0, "the LoRA is of the step that is claimed"
    assert kiln.train().distance(kiln.train("whole")) == 0


def test_dying_between_the_first_lora_and_its_state_loses_only_time(kiln, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        break_renames(patch, SystemExit(), "resume.state", allowed=1)
        kiln.train(save_every=1)
    assert (kiln.folder / "run" / "lora.safetensors").exists()
    assert kiln.train().distance(kiln.train("whole")) == 0


def test_the_command_prints_one_object_and_refuses_before_it_encodes(source, tmp_path, capsys):
    args = ["train", source, "--model", "tiny-anima", "--resolution", 32, "--run", tmp_path / "run", "--steps", 2]
    args += ["--cache-dir", tmp_path / "cache", "--validation-split", 0.3]
    assert "No layer of Anima has 'conv'" in kit.command(capsys, *args, "--layers", "conv", status=2)
    assert not (tmp_path / "cache").exists()
    result = kit.command(capsys, *args, "--preview", "a red circle", "--preview", "a ring", "--preview-steps", 1)
    assert result["steps"] == 2 and Path(result["lora"]).is_file() and Path(result["best"]).is_file()
    assert len(list((tmp_path / "run" / "previews").iterdir())) == 4 and (tmp_path / "run" / "loss.png").is_file()
    assert "rank 16 (now 2)" in kit.command(capsys, *args, "--rank", 2, status=2)


def test_ctrl_c_inside_the_optimizer_finishes_the_step_and_saves_it(source, tmp_path, monkeypatch):
    step, handler = torch.optim.AdamW.step, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda own: signal.raise_signal(signal.SIGINT) or step(own))
    args = ["train", source, "--model", "tiny-anima", "--resolution", 32, "--run", tmp_path / "run", "--steps", 5]
    assert main(list(map(str, args))) == 130
    assert Run(tmp_path / "run").saved_step() == 1 and signal.getsignal(signal.SIGINT) is handler


def test_another_quantization_is_refused_and_another_precision_is_noted(kiln):
    kiln.train(steps=1)
    with pytest.raises(KilnError, match=r"quantization off \(now int8\)"):
        replace(kiln, model=replace(kiln.model, accel=AccelSettings(quantize="int8"))).train(steps=2)
    continued = replace(kiln, model=replace(kiln.model, precision="bf16")).train(steps=2)
    assert "The run was trained in fp32 so far, and goes on in bf16." in continued.report.notes
