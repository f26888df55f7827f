"""Files that a virus scanner, a sync client or a loader holds. Windows then refuses to open, rename or delete them."""

import builtins
import io
import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import kit
import pytest

from framekiln.core import held
from framekiln.core.errors import KilnError
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.pipeline.training import train_lora
from framekiln.core.report import Report
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.train import TrainSettings

SETTINGS = {"steps": 4, "rank": 2, "save_every": 1, "keep_last": 2, "gradient_checkpointing": False}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(held, "PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(held, "_FIRST_PAUSE", 1e-4)


def hold(monkeypatch, refuses):
    """`refuses(verb, file)` is asked before each use of a file that exists."""

    def guard(owner, name, verb, files=1):
        real = getattr(owner, name)

        def guarded(*args, **kwargs):
            mode = (*args[1:2], kwargs.get("mode", "r"))[0]
            action = "append" if verb == "open" and "a" in mode else verb
            for file in args[:files]:
                if isinstance(file, str | Path) and os.path.isfile(file) and refuses(action, Path(file)):
                    raise PermissionError(13, "Access is denied", str(file))
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, guarded)

    for owner, name in ((builtins, "open"), (io, "open"), (io, "FileIO")):
        guard(owner, name, "open")
    guard(os, "replace", "replace", 2)
    guard(os, "rename", "rename", 2)
    guard(os, "unlink", "unlink")


def hold_each_once(monkeypatch, folder):
    """Every other attempt is refused, so each use of a file meets one refusal. Returns the refusals by verb."""
    attempts, refusals = Counter(), Counter()

    def refuses(verb, file):
        if folder not in file.parents or (verb == "replace" and file.suffix != ".partial"):
            return False
        attempts[verb, file] += 1
        refusals[verb] += attempts[verb, file] % 2
        return attempts[verb, file] % 2

    hold(monkeypatch, refuses)
    return refusals


def keep_open(monkeypatch, *names):
    """As a loader does: others can read the file, but not change it."""
    hold(monkeypatch, lambda verb, file: verb != "open" and file.name in names)


def trained(kiln, name="run", **settings):
    model = FamilyTrainable(kiln.model, kit.CPU)
    return train_lora(model, kiln.cache, TrainSettings(**SETTINGS | settings), kiln.folder / name / "run")


def test_files_held_for_a_moment_change_nothing_in_a_run(kiln, monkeypatch):
    unbroken = trained(kiln, "unbroken")
    refusals = hold_each_once(monkeypatch, kiln.folder / "run")
    trained(kiln, steps=2)
    result = trained(kiln)
    monkeypatch.undo()
    assert all(refusals[verb] for verb in ("open", "append", "replace", "unlink"))
    assert result.lora == result.run.lora and result.lora.read_bytes() == unbroken.lora.read_bytes()
    assert result.run.checkpoints() == unbroken.run.checkpoints() and result.best
    assert [event["step"] for event in result.run.events() if event["event"] == "step"] == [1, 2, 3, 4]
    assert not [note for note in result.report.notes if "in use" in note or "kept as" in note]


def test_files_held_for_a_moment_change_nothing_in_a_cache(kiln, source, monkeypatch):
    refusals = hold_each_once(monkeypatch, kiln.folder)
    options = {"resolution": 32, "validation_split": 0.3}
    assert kiln.on(source, **options).cache.digest == kiln.cache.digest
    os.remove(source / "0.png")
    again = kiln.on(source, CacheSettings(prune=True), **options).cache
    assert again.encoded == {"latents": 0, "text": 0} and "Pruned 2 " in again.describe()
    assert all(refusals[verb] for verb in ("open", "replace", "unlink"))


def test_a_lora_that_stays_held_is_noted_and_a_checkpoint_stands_in(kiln, monkeypatch):
    """Windows refuses to replace a file that is mapped, as the stock loader's is."""
    unbroken = trained(kiln, "unbroken", save_every=0)
    old = trained(kiln, steps=2, save_every=0).lora.read_bytes()
    with monkeypatch.context() as patch:
        keep_open(patch, "lora.safetensors", "loss.png")
        result = trained(kiln, save_every=0)
    run = result.run
    assert result.lora == run.checkpoint(4) and result.lora.read_bytes() == unbroken.lora.read_bytes()
    assert run.saved_step() == 4 and run.lora.read_bytes() == old
    assert [note for note in result.report.notes if "in use" in note] == [
        "lora.safetensors is in use or read-only, so the LoRA of step 4 is checkpoints/step-000004.safetensors.",
        "loss.png is in use or read-only, so it does not show the latest steps.",
    ]
    assert trained(kiln, save_every=0).lora.read_bytes() == run.lora.read_bytes() == unbroken.lora.read_bytes()
    assert not list(run.folder.glob("lora-*"))


def test_a_best_lora_or_old_checkpoint_that_stays_held_is_noted_and_made_good_later(kiln, monkeypatch):
    unbroken = trained(kiln, "unbroken", keep_last=1)
    first = trained(kiln, steps=1).best.read_bytes()
    assert first != unbroken.best.read_bytes()
    with monkeypatch.context() as patch:
        keep_open(patch, "best.safetensors", "step-000001.safetensors")
        result = trained(kiln, keep_last=1)
    notes = "\n".join(result.report.notes)
    assert "step-000001.safetensors is in use or read-only, so it was not deleted." in notes
    named = notes.partition("best.safetensors is in use or read-only, so the best LoRA is ")[2].partition(".\n")[0]
    assert (result.run.folder / named).read_bytes() == unbroken.best.read_bytes()
    assert trained(kiln, keep_last=1).best.read_bytes() == unbroken.best.read_bytes()


def test_the_log_and_the_state_catch_up_once_they_are_let_go(kiln, monkeypatch):
    report, holding = Report(), set()
    hold(monkeypatch, lambda verb, file: verb != "open" and file.name in holding)
    for event in kiln.start(report=report, **SETTINGS):
        if (event["event"], event["step"]) == ("step", 2):
            holding |= {"events.jsonl", "resume.state"}
        elif (event["event"], event["step"]) == ("step", 4):
            assert sum("is in use" in note for note in report.notes) == 2
            holding.clear()
    result = kiln.train(**SETTINGS)
    assert not result.events and result.of("step", "step") == [1, 2, 3, 4]
    assert not [note for note in report.notes if "in use" in note]


def test_a_cancel_that_cannot_save_its_state_says_so(kiln, monkeypatch):
    events = kiln.start()
    next(event for event in events if event["event"] == "step")
    keep_open(monkeypatch, "resume.state")
    with pytest.raises(KilnError, match=r"Cannot write .*resume\.state .*whatever has it open"):
        events.close()


def test_many_files_that_stay_held_cost_one_wait(kiln, source, monkeypatch):
    cache = kiln.on(source, resolution=32).cache
    hold(monkeypatch, lambda verb, file: verb == "unlink" or file.suffix == ".png")
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (waits.append(seconds), sleep(seconds)))
    report = Report()
    assert (
        cache.store.prune(set(), report) == (0, 0)
        and f"{len(set(cache.needed()))} could not be deleted" in report.notes[0]
    )
    assert 0 < sum(waits) < 3 * held.PATIENCE_SECONDS
    with pytest.raises(KilnError, match="Access is denied"):
        replace(kiln, folder=kiln.folder / "other").on(source)
