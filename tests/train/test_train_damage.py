"""A run's folder defends itself: whatever happens to its files, no LoRA is lost and no wrong best is reported."""

import json
import random
import re
import shutil
from pathlib import Path

import kit
import pytest

from framekiln.core.errors import KilnError
from framekiln.core.train.previews import latest_previews, preview_frames
from framekiln.core.train.run.folder import Run
from framekiln.core.weights.checkpoint import Checkpoint

from .studio import as_released, claimed_best, contents, step_of


def loras(run):
    return set(contents(run.folder, "*.safetensors").values())


def substitute(file, old, new):
    data = file.read_bytes()
    assert old in data
    file.write_bytes(data.replace(old, new, 1))


@pytest.mark.parametrize("released", [False, True])
def test_with_any_one_file_removed_emptied_or_cut_it_continues_rightly_or_refuses(studio, scripted, released):
    settings = {"save_every": 2, "validate_every": 1, "keep_last": 2, "preview_prompts": ("a",)}
    whole = studio.train("whole/run", steps=5, **settings).run
    half = studio.train("half/run", **settings).run
    files = sorted(contents((as_released(half) if released else half).folder))
    rng, refused = random.Random(0), set()
    for number, (file, harm) in enumerate((file, harm) for file in files for harm in ("removed", "emptied", "cut")):
        run = Run(shutil.copytree(half.folder, studio.folder / f"{number}/run"))
        name, data = half.relative(file), file.read_bytes()
        (run.folder / name).unlink()
        if harm != "removed":
            (run.folder / name).write_bytes(data[: rng.randrange(1, len(data) - 1) if harm == "cut" else 0])
        before, kept = contents(run.folder), loras(run) & loras(half) - {half.lora.read_bytes()}
        try:
            trained = studio.train(f"{number}/run", steps=5, **settings)
        except KilnError as error:
            assert name in str(error) and ". " not in str(error) and contents(run.folder) == before, (name, harm)
            refused.add(name)
            continue
        assert run.lora.read_bytes() == whole.lora.read_bytes() and kept <= loras(run), (name, harm)
        if released and name == "events.jsonl":  # The only record of its best.
            assert claimed_best(trained) == [step_of(run.best)]
        else:
            assert claimed_best(trained) == [step_of(run.best)] == [2], (name, harm)
    assert refused == {"settings.json", "resume.state"}


@pytest.mark.parametrize("name", ["lora.safetensors", "best.safetensors"])
def test_a_finished_run_brings_back_a_lora_that_is_gone_cut_or_zeroed(studio, scripted, name):
    file = studio.train().run.folder / name
    data = file.read_bytes()
    for left in (None, b"", data[:-1], data[:-64].ljust(len(data), b"\0")):
        file.unlink() if left is None else file.write_bytes(left)
        assert claimed_best(studio.train()) == [2] and file.read_bytes() == data


def test_a_kill_before_any_rename_ends_as_an_unbroken_run(studio, scripted, monkeypatch):
    settings = {"steps": 4, "save_every": 2, "validate_every": 1, "keep_last": 1, "preview_prompts": ("a",)}
    replace, copies = Path.replace, []

    def copy_first(partial, target):
        if (folder := studio.folder / "run") in target.parents:
            copies.append(shutil.copytree(folder, studio.folder / f"{len(copies)}/run"))
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        whole = studio.train(**settings).run
    assert len(copies) > 15
    for folder in copies:
        trained = studio.train(folder, **settings)
        assert claimed_best(trained) == [2], folder
        for pattern in ("*.safetensors", "step-*.png", "*.partial"):
            found = {trained.run.relative(file): data for file, data in contents(folder, pattern).items()}
            assert found == {whole.relative(file): data for file, data in contents(whole.folder, pattern).items()}


@pytest.mark.parametrize("left", ["checkpoints", "best.safetensors", "resume.state", "events.jsonl"])
@pytest.mark.parametrize("record", ["settings.json", None])
def test_whatever_is_left_of_a_run_guards_its_folder(studio, left, record):
    run = studio.train().run
    for entry in run.folder.iterdir():
        if entry.name not in (left, record):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    before = contents(run.folder)
    for change in ({"rank": 2}, {"seed": 1}):
        with pytest.raises(KilnError, match="another run"):
            studio.train(**change)
    assert contents(run.folder) == before


def test_a_folder_in_the_place_of_the_lora_is_named(studio):
    lora = studio.train().run.lora
    lora.unlink(), lora.mkdir()
    with pytest.raises(KilnError, match=r"lora\.safetensors .*move the folder of that name away"):
        studio.train(steps=4)


def test_a_run_without_its_state_is_not_given_to_other_data(studio):
    run = studio.train().run
    run.lora.unlink(), (run.folder / "resume.state").unlink()
    before = contents(run.folder)
    assert studio.train(data=studio.other_data(), fork=True).run.folder.name == "run-2"
    assert contents(run.folder) == before


@pytest.mark.parametrize("name", ["lora.safetensors", "best.safetensors", "checkpoints/step-000006.safetensors"])
def test_another_lora_in_the_place_of_one_of_ours_is_moved_aside(studio, scripted, name):
    run, other = studio.train().run, studio.train("other", seed=1).run.lora.read_bytes()
    (run.folder / name).write_bytes(other)
    assert claimed_best(studio.train()) == [step_of(run.best)] == [2]
    assert claimed_best(studio.train(steps=6)) == [step_of(run.best)] == [6]
    assert (run.folder / name.replace(".", "-001.")).read_bytes() == other


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("lost", ["events.jsonl", "best.json"])
def test_the_best_outlives_either_record_of_it(studio, scripted, lost, metadata):
    settings = {"keep_last": 1, "store_metadata": metadata}
    run = studio.train(**settings).run
    best = run.best.read_bytes()
    (run.folder / lost).write_bytes(b"")
    for steps in (3, 5):
        assert claimed_best(studio.train(steps=steps, **settings)) == [2]
    assert run.best.read_bytes() == run.checkpoint(2).read_bytes() == best
    assert metadata or not any("step" in key or "loss" in key for key in Checkpoint.open(run.best).metadata)


def test_a_best_with_no_record_at_all_is_kept(studio, scripted):
    run = as_released(studio.train(keep_last=1).run)
    best = run.best.read_bytes()
    run.log_file.write_bytes(b"")
    trained = studio.train(keep_last=1)
    assert run.best.read_bytes() == best and not claimed_best(trained) and trained.best is None
    assert claimed_best(studio.train(steps=6, keep_last=1)) == [6]
    assert (run.folder / "best-001.safetensors").read_bytes() == best


def test_a_kill_between_the_record_and_the_best_leaves_the_earlier_best(studio, scripted):
    run = studio.train(steps=5).run
    saved = {file: file.read_bytes() for file in (run.lora, run.best, run.state_file)}
    studio.train(steps=6)
    for file, data in saved.items():
        file.write_bytes(data)
    assert claimed_best(studio.train(steps=5)) == [2] and claimed_best(studio.train(steps=6)) == [6]
    assert sorted(file.name for file in run.folder.glob("*.safetensors")) == ["best.safetensors", "lora.safetensors"]


@pytest.mark.parametrize("released", [False, True])
def test_a_best_that_is_ahead_of_the_last_save_is_reported_as_it_is(studio, scripted, released):
    run = studio.train(steps=5, save_every=5, validate_every=1).run
    saved = {file: file.read_bytes() for file in (run.lora, run.folder / "resume.state")}
    studio.train(steps=6, save_every=5)
    for file, data in saved.items():
        file.write_bytes(data)
    if released:
        as_released(run)
    for steps in (5, 5, 8):
        assert claimed_best(studio.train(steps=steps, save_every=5, validate_every=1)) == [step_of(run.best)] == [6]
    assert [event["step"] for event in run.events() if event.get("best")] == [1, 2, 6]


def test_a_best_that_was_moved_away_is_not_succeeded_by_a_worse_step(studio, scripted):
    settings = {"save_every": 0, "validate_every": 1}
    studio.train(**settings).run.best.unlink()
    trained = studio.train(steps=5, **settings)
    assert not trained.run.best.exists() and not claimed_best(trained)
    assert any("Step 2 was the best" in note for note in trained.report.notes)


def test_a_best_of_one_or_two_pictures_comes_with_a_caution(studio):
    kit.pictures(studio.folder / "many", 12, (32, 32))
    assert "only 2 held-out files" in " ".join(studio.train().report.notes)
    assert "held-out" not in " ".join(studio.train("more", data="many").report.notes)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"step":"3"', b'"step":"2"'), (b'"step":"3"', b'"step":"0"'), (b"F32", b"I32"), (b"0.down", b"0.dowo")],
)
def test_a_damaged_header_of_the_state_is_refused(studio, old, new, released):
    run = studio.train().run
    substitute((as_released(run) if released else run).folder / "resume.state", old, new)
    with pytest.raises(KilnError, match=r"resume\.state is damaged"):
        studio.train(steps=5)


def test_no_flipped_bit_in_a_record_changes_the_lora_or_the_best(studio, scripted):
    whole = studio.train("whole/run", steps=4).run.lora.read_bytes()
    half, rng = studio.train("half/run").run, random.Random(1)
    for number, name in enumerate(["resume.state", "best.json", "dataset.json", "events.jsonl"] * 10):
        run = Run(shutil.copytree(half.folder, studio.folder / f"{number}/run"))
        data = bytearray((run.folder / name).read_bytes())
        end = 8 + int.from_bytes(data[:8], "little") if name == "resume.state" else len(data)
        data[rng.randrange(end)] ^= 1 << rng.randrange(7)
        (run.folder / name).write_bytes(data)
        try:
            trained = studio.train(f"{number}/run", steps=4)
        except KilnError as error:
            assert name == "resume.state" and "resume.state is damaged" in str(error)
        else:
            assert run.lora.read_bytes() == whole and claimed_best(trained) == [step_of(run.best)] == [2], name


@pytest.mark.parametrize(("released", "change"), [(False, {"seed": 1}), (True, {"rank": 2})])
def test_another_runs_state_is_refused(studio, released, change):
    run, other = studio.train().run, studio.train("other", **change).run
    shutil.copy((as_released(other) if released else other).state_file, run.folder)
    with pytest.raises(KilnError, match="belongs to another run"):
        studio.train(steps=5)


def test_events_that_are_json_but_damaged_are_passed_over(studio, scripted):
    settings = {"preview_prompts": ("a",), "save_every": 3}
    run = studio.train(**settings).run
    lines, events = [], run.events()
    for event in events:
        for key in event.keys() & {"event", "step", "loss", "validation_loss", "number", "file", "prompt"}:
            lines += [json.dumps(event | {key: value}) for value in (None, [], True, 10**400)]
            lines.append(json.dumps(event | {key: 0.123456}).replace("0.123456", "1e999"))
            if key != "prompt" and (key != "file" or event["event"] == "preview"):
                lines.append(json.dumps(event).replace(f'"{key}":', '"lnss":'))
    with (run.folder / "events.jsonl").open("a") as log:
        log.write("\n".join([*lines, "[" * 100_000]))
    assert run.events() == events
    substitute(run.folder / "events.jsonl", b'"loss"', b'"lnss"')
    assert "lacks 1 of the 3 steps" in " ".join(studio.train(steps=4, **settings).report.notes)
    assert b"lnss" not in (run.folder / "events.jsonl").read_bytes()


@pytest.mark.parametrize("size", [0, 20, 60, -30])
def test_a_damaged_preview_is_passed_over(studio, size):
    run = studio.train(steps=1, preview_prompts=("a", "b")).run
    damaged, whole = latest_previews(run, run.events())
    damaged.write_bytes(damaged.read_bytes()[:size])
    assert latest_previews(run, run.events()) == [whole] and len(preview_frames([damaged, whole])) == 1
    notes = studio.train(steps=1, preview_prompts=("a", "b")).report.notes
    assert f"{run.relative(damaged)} is damaged, so it is not shown." in notes
    whole.unlink()
    notes = studio.train(steps=1, preview_prompts=("a", "b")).report.notes
    assert f"{run.relative(whole)} is gone, so it is not shown." in notes


def test_a_run_that_the_user_named_with_a_number_is_no_fork(studio):
    studio.train("cat")
    theirs = studio.train("cat-2", studio.other_data()).run
    before = contents(theirs.folder)
    for steps in (4, 5):
        trained = studio.train("cat", "other", steps=steps, fork=True)
        assert trained.run.folder.name == "cat-3" and contents(theirs.folder) == before
    assert "Continued from step 4." in trained.report.notes and "0.txt" not in trained.report.notes[0]
    studio.train("cat-3", "other", steps=6)
    shutil.rmtree(theirs.folder), shutil.rmtree(studio.folder / "cat")
    assert "Continued from step 6." in studio.train("cat", "other", steps=7, fork=True).report.notes


def test_a_fork_of_the_release_goes_on_and_keeps_the_lora_that_it_had(studio):
    as_released(studio.train("cat").run)
    fork = as_released(studio.train("cat", studio.other_data(), fork=True, save_every=0).run)
    lora = fork.lora.read_bytes()
    trained = studio.train("cat", "other", steps=4, fork=True, save_every=0)
    assert trained.run == fork and "Continued from step 3." in trained.report.notes
    assert (fork.folder / "lora-001.safetensors").read_bytes() == lora


def test_a_damaged_neighbour_is_passed_over_by_name(studio):
    studio.train("cat")
    neighbour = studio.train("cat-2").run
    (neighbour.folder / "settings.json").write_bytes(b"")
    trained = studio.train("cat", studio.other_data(), fork=True)
    assert trained.run.folder.name == "cat-3" and "cat-2" in trained.report.notes[0]


def test_other_data_is_told_by_its_files(studio):
    studio.train()
    pictures = studio.folder / "pictures"
    (pictures / "1.txt").write_text("a dog")
    (pictures / "2.png").unlink()
    shutil.copy(pictures / "3.png", pictures / "new.png")
    (pictures / "new.txt").write_text("a cat")
    words = r"added: new\.png; removed: 2\.png; changed [^:]*: 1\.png; moved across the validation split: 4\.png\)"
    with pytest.raises(KilnError, match=rf"other data \({words}"):
        studio.train(steps=4)
    assert re.search(words, studio.train(fork=True).report.notes[0])


def test_renamed_files_keep_their_place_in_the_run(studio):
    whole = studio.train("whole/run", steps=8).run
    studio.train()
    for old, new, steps in (("0", "z", 5), ("5", "00", 8)):
        for file in list(studio.folder.glob(f"pictures/{old}.*")):
            file.rename(file.with_stem(new))
        trained = studio.train(steps=steps, fork=True)
    assert trained.run.folder.name == "run" and trained.run.lora.read_bytes() == whole.lora.read_bytes()
    assert [e.get("validation_loss") for e in trained.run.events() if e["event"] == "validation"] == [
        e["validation_loss"] for e in whole.events() if e["event"] == "validation"
    ]


@pytest.mark.parametrize(("kind", "place"), [("step", "renamed"), ("saved", "whole/renamed")])
def test_a_run_whose_folder_is_moved_saves_there_and_stops(studio, kind, place):
    settings = {"steps": 5, "save_every": 2, "preview_prompts": ("a",)}
    whole = studio.train("whole/renamed-not", **settings).run

    def move(run, event):
        if (event["event"], event["step"]) == (kind, 3 if kind == "step" else 2) and run.folder.exists():
            run.folder.rename(studio.folder / place)

    with pytest.raises(KilnError, match=r"was moved to .*renamed during training"):
        studio.train(on_event=move, **settings)
    assert not (studio.folder / "run").exists()
    assert Run(studio.folder / place).saved_step() == (3 if kind == "step" else 2)
    moved = studio.train(place, **settings).run
    assert Checkpoint.open(moved.lora).digest == Checkpoint.open(whole.lora).digest


def test_a_run_whose_folder_is_deleted_stops_and_does_not_bring_it_back(studio):
    def delete(run, event):
        if (event["event"], event["step"]) == ("step", 2):
            shutil.rmtree(run.folder)

    with pytest.raises(KilnError, match="was deleted or moved"):
        studio.train(on_event=delete)
    assert not (studio.folder / "run").exists()


@pytest.mark.parametrize(("schedule", "words"), [("linear", "5.0 times"), ("cosine", "20.4 times"), ("constant", "")])
def test_stretching_a_schedule_says_how_far_the_rate_rises(studio, schedule, words):
    settings = {"schedule": schedule, "save_every": 0}
    studio.train(steps=10, **settings)
    notes = [note for note in studio.train(steps=20, **settings).report.notes if "learning rate" in note]
    assert [words in note for note in notes] == ([True] if words else [])
