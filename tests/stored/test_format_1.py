"""What the first release stored. The files in format-1 were written by it, and are never made again."""

import shutil
from pathlib import Path

import pytest
from kit import command
from safetensors.torch import load, load_file

PICTURES = "pictures --model tiny-anima --resolution 32 --flip --alpha-mask --cache-dir cache"
CLIPS = "clips --model tiny-hunyuan15 --resolution 32 --frames 5 --task image-to-video --cache-dir cache"
RUNS = {
    "lora": f"{PICTURES} --layers self_attn_q,mlp_layer1",
    "loha": f"{PICTURES} --layers self_attn_q,mlp_layer1",
    "lokr": f"{CLIPS} --layers img_attn_qkv",
}
SETTINGS = "--rank 2 --blocks 0 --learning-rate 0.01 --save-every 0 --steps 4"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))


@pytest.mark.parametrize("data", [PICTURES, CLIPS], ids=["pictures", "clips"])
def test_its_cache_is_reused_whole(capsys, data):
    assert command(capsys, "cache", *data.split())["encoded"] == {"latents": 0, "text": 0}
    assert command(capsys, "check", *data.split())["passed"]


@pytest.mark.parametrize("adapter", RUNS)
def test_its_half_finished_run_ends_as_the_release_would_end_it(capsys, adapter):
    halfway, expected = load_file(f"runs/{adapter}/lora.safetensors"), load_file(f"finished-{adapter}.safetensors")
    halfway = {key: value.clone() for key, value in halfway.items()}
    flags = f"{RUNS[adapter]} {SETTINGS} --adapter {adapter} --run runs/{adapter}"
    result = command(capsys, "train", *flags.split())
    assert "Continued from step 2." in result["notes"]
    found = load_file(result["lora"])
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert (found[key] - value).norm() <= 1e-3 * (value - halfway[key]).norm(), key


def test_its_run_needs_only_the_dataset_named_and_that_once(capsys):
    assert "lacks SOURCE, as an earlier Framekiln" in command(capsys, "train", "--run", "runs/lora", status=2)
    data = PICTURES.replace("--model tiny-anima", "").split()
    assert command(capsys, "train", *data, "--run", "runs/lora")["steps"] == 2
    assert "Continued from step 2." in command(capsys, "train", "--run", "runs/lora", "--steps", 3)["notes"]


def test_its_profile_skips_steps_at_once(capsys):
    flags = "--model tiny-anima --prompt circle --steps 10 --step-cache forecast --profiles profiles --out out"
    assert command(capsys, "sample", *flags.split())["computed_steps"] == 6


def test_its_run_is_forked_and_continued_with_a_change(capsys):
    """From one optimizer state, a step at a tenth of the rate is a tenth as long."""
    flags = f"{RUNS['lora']} {SETTINGS} --run runs/lora --steps 3".split()
    stored = {file: file.read_bytes() for file in Path("runs/lora").iterdir()}
    halfway = load(stored[Path("runs/lora/lora.safetensors")])
    assert "learning_rate 0.01 (now 0.001)" in command(capsys, "train", *flags, "--learning-rate", 0.001, status=2)

    fork = command(capsys, "train", *flags, "--fork-from", "runs/lora/lora.safetensors")
    assert fork["run"] == str(Path("runs/lora-2")) and all(file.read_bytes() == data for file, data in stored.items())
    changed = command(capsys, "train", *flags, "--learning-rate", 0.001, "--on-change", "continue")
    assert changed["run"] == str(Path("runs/lora")) and "Continued from step 2." in changed["notes"]
    at_full_rate, at_a_tenth = load_file(fork["lora"]), load_file(changed["lora"])
    for key in (key for key in halfway if not key.endswith("alpha")):
        full, tenth = at_full_rate[key] - halfway[key], at_a_tenth[key] - halfway[key]
        assert full.norm() > 0 and (10 * tenth - full).norm() <= 1e-3 * full.norm(), key
