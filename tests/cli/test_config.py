"""--config, and --run alone."""

import json
import shutil

import pytest
from kit import command, pictures


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pictures(tmp_path / "data", 2)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_goes_on_alone_and_its_file_trains_it_again(folder, capsys, monkeypatch):
    flags = ["data", "--model", "tiny-anima", "--rank", 3, "--blocks", 0, "--flip", "--no-cudnn", "--cache-dir", "c"]
    flags += ["--no-gradient-checkpointing", "--precision", "fp32", "--preview", "a ring --s 1"]
    command(capsys, "train", *flags, "--run", "whole/run", "--steps", 3)
    command(capsys, "train", *flags, "--run", "first/run", "--steps", 2)
    shutil.move("first", "moved")
    monkeypatch.chdir("moved")
    assert "Continued from step 2." in command(capsys, "train", "--run", "run", "--steps", 3)["notes"]
    again = command(capsys, "train", "--config", "run/command.json", "--run", "again/run")
    assert again["steps"] == 3 and again["cache"]["cache_dir"] == str(folder / "c")
    for name in ("lora.safetensors", "command.json", "previews/step-000003-0.png"):
        assert len({(folder / home / "run" / name).read_bytes() for home in ("whole", "moved", "moved/again")}) == 1

    kept = (folder / "moved/run/command.json").read_bytes()
    assert json.loads(kept)["no_cudnn"] is True and json.loads(kept)["gradient_checkpointing"] is False
    assert "rank 3 (now 4)" in command(capsys, "train", "--run", "run", "--rank", 4, status=2)
    assert (folder / "moved/run/command.json").read_bytes() == kept


def test_the_file_holds_what_is_in_force_after_a_change(folder, capsys):
    def kept(run):
        flags = json.loads((folder / run / "command.json").read_text())
        assert not flags.keys() & {"on_change", "fork_from"}
        return flags["learning_rate"], flags["flip"], flags["steps"]

    flags = ["data", "--model", "tiny-anima", "--blocks", 0, "--flip", "--resolution", 32, "--save-every", 1]
    command(capsys, "train", *flags, "--run", "run", "--steps", 1)
    assert kept("run") == (None, True, 1)
    command(capsys, "train", "--run", "run", "--steps", 2, "--learning-rate", 0.01, "--on-change", "continue")
    command(capsys, "train", "--run", "run", "--steps", 3, "--no-flip", "--on-change", "fork")
    command(capsys, "train", "--run", "early", "--fork-from", "run/checkpoints/step-000001.safetensors")
    assert [kept(run) for run in ("run", "run-2", "early")] == [(0.01, True, 2), (0.01, False, 3), (0.01, True, 2)]
    assert "Continued from step 3." in command(capsys, "train", "--run", "run-2", "--steps", 4)["notes"]
    flags = ["--prompt", "a ring --s 1 --w 32 --h 32", "--checkpoints", "last", "--out", "grid.png"]
    assert len(command(capsys, "compare", "--run", "run", *flags)["cells"]) == 2


def test_a_flag_wins_over_the_file_even_at_its_default(folder, capsys):
    lines = ["source = 'data'", "model = 'tiny-anima'", "run = 'run'", "steps = 1", "blocks = 0", "precision = 'bf16'"]
    lines += ["learning-rate = 1e-3", "preview = 'from the file --s 1'", "device = 'cpu'"]
    (folder / "mine.toml").write_text("\n".join(lines), encoding="utf-8-sig")
    command(capsys, "train", "--config", "mine.toml", "--precision", "auto", "--preview", "from a flag --s 1")
    record = json.loads((folder / "run/settings.json").read_text())
    assert record["settings"]["preview_prompts"] == ["from a flag --s 1"]
    assert (record["model"]["precision"], record["settings"]["learning_rate"]) == ("fp32", 1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rnak": 4}', "'rnak', which is no flag of this command: correct it, perhaps as rank"),
        ('{"rank": 4.5}', "rank is 4.5"),
        ('{"rank": [4]}', "one text or number"),
        ('{"flip": "yes"}', "true or false"),
        ('{"schedule": "steep"}', "one of constant"),
        ('{"vae": ""}', "The path is empty"),
        ('{"format": 2}', "update Framekiln"),
        ('{"rank": ', "not valid JSON at line 1"),
        ("[]", "no table of flags"),
        ('{"source": "data", "run": "run", "steps": 1}', "train lacks --model:"),
    ],
)
def test_a_mistake_in_the_file_is_named(folder, capsys, text, message):
    (folder / "mine.json").write_text(text)
    assert message in command(capsys, "train", "--config", "mine.json", status=2)


def test_a_missing_file_is_named(folder, capsys):
    assert "gone.json" in command(capsys, "train", "--config", "gone.json", status=2)
    assert "data has no command.json" in command(capsys, "train", "--run", "data", status=2)
