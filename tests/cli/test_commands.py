import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
import torch
from kit import FRAMEKILN, clips, command, pictures, run_process
from oracles import REPO
from PIL import Image

from framekiln.core import requirements
from framekiln.core.cli import display
from framekiln.core.cli.main import main
from framekiln.core.demo import run as demo
from framekiln.core.demo.lessons import NEW_MOTION
from framekiln.core.errors import KilnError, explained
from framekiln.core.families.opening import open_model
from framekiln.core.progress import silent
from framekiln.core.weights.spec import NetworkSpec

TINY = ("--model", "tiny-anima")


def test_dataset_lists_and_exports_without_loading_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(NetworkSpec, "load", lambda *args, **kwargs: pytest.fail("loaded weights"))
    source = pictures(tmp_path / "my set [v2] ü猫", 2, (200, 100))
    (source / "broken.png").write_bytes(b"no picture")
    pasted = '"' + str(source).replace("/", "\\") + '"'
    result = command(capsys, "dataset", pasted, *TINY, "--resolution", 96, "--export", tmp_path / "out")
    first = result["items"][0]
    assert (first["size"], first["caption"]) == ([200, 100], "a red circle")
    assert (
        list(Image.open(first["exported"]).size) == first["bucket"]
        and first["bucket"][0] >= 2 * first["bucket"][1] == 128
    )
    assert [Path(skip["path"]).name for skip in result["skipped"]] == ["broken.png"]


def test_cache_train_and_sample(tmp_path, capsys):
    data = (pictures(tmp_path / "data"), *TINY, "--cache-dir", tmp_path / "cache")
    assert command(capsys, "cache", *data)["encoded"] == {"latents": 4, "text": 4}
    trained = command(capsys, "train", *data, "--run", tmp_path / "run", "--steps", 3)
    assert trained["cache"]["reused"] == {"latents": 4, "text": 4}
    flags = ("sample", *TINY, "--prompt", "a red circle", "--out", tmp_path / "out", "--steps", 2, "--batch", 2)
    plain, tuned = command(capsys, *flags), command(capsys, *flags, "--lora", trained["lora"], "--lora-strength", 2)
    assert (tuned["steps"], tuned["computed_steps"]) == (2, 2) and "60 modules matched, strength 2" in str(
        tuned["engaged"]
    )
    assert len({Image.open(file).tobytes() for file in plain["files"] + tuned["files"]}) == 4
    recorded = Image.open(tuned["files"][1]).info["parameters"]
    assert recorded.startswith("a red circle\nSteps: 2, ") and str(tmp_path) not in recorded
    assert 'Model: tiny-anima, LoRAs: "run/lora.safetensors: 2", Batch size: 2, Batch pos: 1' in recorded


def test_every_prompt_is_sampled_as_it_would_be_alone(tmp_path, capsys):
    flags = ("sample", *TINY, "--out", tmp_path, "--steps", 2, "--seed", 7, "--negative", "猫")
    both = command(capsys, *flags, "--prompt", "a red circle", "--prompt", "a blue square")
    first, second = map(Image.open, both["files"])
    alone = Image.open(*command(capsys, *flags, "--prompt", "a blue square")["files"])
    assert first.tobytes() != second.tobytes() == alone.tobytes() and both["steps"] == 4
    assert second.info["parameters"].startswith("a blue square\nNegative prompt: 猫\n")
    assert "Seed: 7, Size: 64x64" in second.info["parameters"]


def test_redirected_output_gets_progress_in_whole_lines(tmp_path, capsys, monkeypatch):
    train = ["train", str(pictures(tmp_path / "data", 1)), *TINY, "--cache-dir", str(tmp_path / "cache"), "--run"]
    monkeypatch.setattr(display, "_QUIET_SECONDS", 1000)
    for seconds, steps in ((1000, ["1"]), (0, ["1", "2", "3"])):
        monkeypatch.setattr(display, "_LOG_SECONDS", seconds)
        assert main([*train, str(tmp_path / str(seconds)), "--steps", "4", "--blocks", "0"]) == 0
        log = capsys.readouterr().err
        assert re.findall(r"^Training: +\d+% (\d)/4 \[.*, loss [\d.]+\]$", log, re.M) == steps and "\r" not in log


@pytest.mark.parametrize("seconds", [0.5, 2], ids=["short stages", "long stages"])
def test_stages_that_take_turns_get_a_line_every_ten_seconds(capsys, monkeypatch, seconds):
    monkeypatch.setattr(display, "time", clock := SimpleNamespace(monotonic=lambda: clock.now, now=0))
    bars = display.Bars()
    for turn in range(int(100 / seconds)):
        for done in range(2):
            bars(("Training", "Previewing")[turn % 2], done, 2)
            clock.now += seconds / 2
    assert 9 <= len(capsys.readouterr().err.splitlines()) <= 12


def test_a_clip_is_written_as_mp4(tmp_path, capsys):
    start = pictures(tmp_path / "data", 1) / "0.png"
    flags = ("--prompt", "a red circle moving up", "--out", tmp_path, "--steps", 2, "--frames", 13, "--image", start)
    result = command(capsys, "sample", "--model", "tiny-hunyuan15", *flags)
    with av.open(result["files"][0]) as file:
        assert ([frame.width for frame in file.decode(video=0)], file.streams.video[0].average_rate) == ([64] * 13, 24)
        assert file.metadata["comment"].startswith("a red circle moving up\nSteps: 2, ")
    assert "trim" in result["engaged"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sample --model nothing --prompt x --out {out}", "nothing does not exist"),
        ("sample --model {data} --prompt x --out {out}", "top folder of a diffusers model"),
        ("sample --model {data}/0.png --prompt x --out {out}", "not a safetensors file"),
        ("sample --model tiny-anima --prompt x --out {data}/0.png", "stands where a folder is needed"),
        ("sample --model tiny-anima --prompt x --out {out} --lora {data}/gone", "Cannot read"),
        ("sample --model tiny-anima --prompt x --out {out} --steps -1", "steps is -1"),
        ("sample --model tiny-anima --prompt x --out {out} --steps many", "invalid int value"),
        ("sample --model tiny-anima --prompt x --out {out} --budget 0", "budget is 0"),
        ("sample --model tiny-anima --prompt x --out {out} --table nope", "choose one of calibrated"),
        ("sample --model tiny-anima --prompt x --out {out} --device cuda:99", "finds no device"),
        ("sample --model tiny-hunyuan15 --prompt x --out {out} --image {data}/0.txt", "0.txt"),
        ("calibrate --model tiny-anima --prompt x --prompt y", "--prompt is given twice"),
        ("world --prompt x --prompt y", "--prompt is given twice"),
        ("dataset {out} --model tiny-anima", "out"),
        ("dataset {clips} --model tiny-hunyuan15 --frames 33", "too"),
        ("cache {data} --model tiny-anima --resolution 0", "esolution"),
        ("cache {data} --model tiny-anima --cache-dir {data}/0.png", "Cannot write"),
        ("check {data} --model tiny-anima --cache-dir {out}", "run framekiln cache first"),
        ("train {data} --model tiny-anima --run {data}/0.png --steps 1", "Cannot write"),
        ("quantize --model tiny-anima --out {data}/0.png", "Cannot"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(tmp_path, capsys, arguments, message):
    places = {"data": pictures(tmp_path / "data", 1), "clips": clips(tmp_path / "clips", 1), "out": tmp_path / "out"}
    assert message in command(capsys, *(word.format(**places) for word in arguments.split()), status=2)


def test_a_missing_or_old_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    monkeypatch.setattr("transformers.__version__", "4.50.3")
    with pytest.raises(
        KilnError, match=r'transformers 4.50.3 is too old and filelock is not installed.*install "transformers>='
    ):
        requirements.require("numpy", "transformers", "filelock")


def test_an_old_pytorch_is_named_before_anything_needs_it(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("torch.__version__", "2.5.1+cu124")
    monkeypatch.delattr("torch.accelerator")
    for words in (["demo"], ["sample", "--model", "tiny-anima", "--prompt", "a"]):
        line = command(capsys, *words, "--out", tmp_path / "out.png", status=2)
        assert "PyTorch 2.5.1+cu124 is too old, and Framekiln needs 2.6 or later" in line and "pip" not in line
    for version in ("2.6.0a0+git1234567", "2.10.0+rocm7.2"):
        monkeypatch.setattr("torch.__version__", version)
        requirements.require_torch()


def test_running_out_of_memory_says_what_to_lower():
    with pytest.raises(KilnError, match="lower the resolution"), explained():
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_help_needs_no_torch():
    script = (
        "import sys; from framekiln.core.cli.main import parser; parser().format_help(); print('torch' in sys.modules)"
    )
    assert run_process(sys.executable, "-P", "-c", script).strip() == "False"


def test_a_short_video_demo_writes_its_picture_lora_and_report(tmp_path, monkeypatch):
    for name, value in {"SEEDS": 2, "_SHOWN": 2, "_STEPS": 8}.items():
        monkeypatch.setattr(demo, name, value)
    lesson = replace(NEW_MOTION, training=replace(NEW_MOTION.training, steps=2))
    report = demo.run_demo(lesson, tmp_path, torch.device("cpu"), silent)
    assert report == json.loads((tmp_path / "report.json").read_text()) and report["model"] == "tiny-hunyuan15"
    assert Image.open(report["picture"]).width > 2 * 240
    assert open_model("tiny-hunyuan15").with_lora(Path(report["lora"])).loras[0].updates


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--video"]], ids=["picture", "video"])
def test_the_demo_teaches_its_concept(tmp_path, flags):
    """From the repository root, where a console script must not see our folders as packages."""
    done = subprocess.run(
        [FRAMEKILN, "demo", "--out", tmp_path, "--json", *flags], cwd=REPO, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    report = json.loads(done.stdout)
    assert report == json.loads((tmp_path / "report.json").read_text()) and report["seeds"] == 32
    assert report["concept_before"] <= 0.2 and report["concept_after"] >= 0.8 and report["colour_before"] >= 0.9
    assert (
        report["magcache"]["computed_steps"] < report["magcache"]["steps"]
        and Image.open(tmp_path / "demo.png").width > 600
    )
