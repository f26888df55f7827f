import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from kit import command, pictures
from PIL import Image

from framekiln.core.cli import main, options
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm.camera.path import CameraPath
from framekiln.core.families.sana_wm.parts.folders import CONVERTED
from framekiln.core.media.writer import mp4_writer

from .sana_loading import FOV, PROMPT, walked

TINY = ("--model", "tiny-sana-wm")


@pytest.fixture
def world(tmp_path, picture):
    picture.save(tmp_path / "start.png")
    return "world", "--image", tmp_path / "start.png", "--prompt", PROMPT, "--out", tmp_path / "out", "--device", "cpu"


def played(file):
    with av.open(str(file)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]), video.streams[0].average_rate


def test_the_tiny_model_makes_a_video_and_nothing_is_overwritten(capsys, world):
    first, second = (command(capsys, *world, *TINY, "--actions", "w-30,lw-24") for _ in range(2))
    frames, rate = played(*first["files"])
    assert frames.shape == (49, 96, 160, 3) and rate == 16 and first["frames"] == 49
    assert first["engaged"]["mode"] == "streaming, nvlabs dialect" and "Triton GDN kernels" in first["not_engaged"]
    assert first["files"] != second["files"] and np.array_equal(played(*second["files"])[0], frames)


def test_a_pose_file_gives_the_sampler_s_frames_as_pictures(capsys, world, picture, tmp_path):
    np.save(poses := tmp_path / "poses.npy", CameraPath.from_actions("iw-24").poses.numpy())
    flags = ("--poses", poses, "--fov", FOV, "--seed", 3, "--width", 96, "--height", 64, "--format", "png")
    files = command(capsys, *world, *TINY, *flags)["files"]
    expected = walked(open_model("tiny-sana-wm"), picture, "iw-24")[0].mul(255).round().byte()
    assert torch.equal(torch.tensor(np.stack([np.asarray(Image.open(file)) for file in files])), expected)
    assert Image.open(files[-1]).info["parameters"] == f"{PROMPT}\nSeed: 3, Model: tiny-sana-wm, Poses: poses.npy"


def test_the_bidirectional_mode_finds_its_profile(capsys, world, sana_diffusers):
    flags = ("--model", sana_diffusers, "--actions", "w-8", "--width", 64, "--height", 64, "--steps", 12, "--budget", 7)
    assert [command(capsys, *world, *flags)["computed_steps"] for _ in range(2)] == [12, 7]


def test_a_conversion_that_cannot_go_beside_the_pickle_goes_to_our_folder(capsys, world, sana_streaming, tmp_path):
    folder = shutil.copytree(sana_streaming, tmp_path / "release")
    (folder / CONVERTED).unlink()
    (folder / CONVERTED).mkdir()
    result = command(capsys, *world, "--model", folder, "--actions", "w-24", "--width", 64, "--height", 64)
    assert Path(result["engaged"]["converted checkpoint"]).parent == options.home() / "converted"


@pytest.mark.parametrize("format", ["mp4", "png"])
def test_frames_are_written_as_they_come_and_a_cancel_keeps_them(capsys, world, tmp_path, monkeypatch, format):
    def cancel(self, stage, done, total):
        if (stage, done) == ("Sampling", 12):
            raise KeyboardInterrupt

    monkeypatch.setattr(main.Bars, "__call__", cancel)
    result = command(capsys, *world, *TINY, "--actions", "w-240", "--format", format, status=130)
    assert result["cancelled"] and result["frames"] == 49 and len(list((tmp_path / "out").iterdir())) == 1
    assert len(played(*result["files"])[0] if format == "mp4" else result["files"]) == 49


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((*TINY, "--actions", "w-24,q-3"), "'q' at character 6"),
        ((*TINY,), "--actions --poses is required"),
        ((*TINY, "--poses", "absent.npy"), "absent.npy does not exist"),
        ((*TINY, "--actions", "w-24", "--fov", 200), "field of view"),
        ((*TINY, "--actions", "w-24", "--image", "absent.png"), "absent.png"),
        (("--model", "tiny-anima", "--actions", "w-24"), "Anima, which takes no camera path"),
    ],
)
def test_a_mistake_is_one_sentence_and_writes_nothing(capsys, world, tmp_path, flags, cause):
    assert cause in command(capsys, *world, *flags, status=2)
    assert not list(tmp_path.glob("out/*"))


def test_every_other_command_refuses_the_family(capsys, tmp_path):
    data, out = pictures(tmp_path / "data", 1), tmp_path / "out"
    refusals = {
        ("dataset", data): "cannot train SANA-WM",
        ("cache", data): "cannot train SANA-WM",
        ("train", data, "--run", out, "--steps", 1): "cannot train SANA-WM",
        ("sample", "--prompt", "a", "--out", out): "framekiln world",
        ("calibrate",): "framekiln world",
        ("quantize", "--out", out): "no loader for SANA-WM",
    }
    for arguments, cause in refusals.items():
        assert cause in command(capsys, *arguments, *TINY, status=2)


def test_the_writer_keeps_order_across_pieces_and_refuses_another_size(tmp_path):
    levels = np.arange(0, 240, 4, dtype=np.uint8)
    frames = np.broadcast_to(levels[:, None, None, None], (len(levels), 32, 48, 3))
    with mp4_writer(file := tmp_path / "a.mp4", 16) as video:
        for piece in np.split(frames, [25, 49]):
            video.add(piece)
    assert np.abs(played(file)[0].mean(axis=(1, 2, 3)) - levels).max() < 2
    with pytest.raises(KilnError, match="one size"), mp4_writer(tmp_path / "b.mp4", 16) as video:
        video.add(frames)
        video.add(frames[:, :16])
    with pytest.raises(KilnError, match="without frames"), mp4_writer(tmp_path / "c.mp4", 16):
        pass
    assert list(tmp_path.iterdir()) == [file]


def test_the_command_s_flags_import_nothing_heavy():
    script = "import sys, json, framekiln.core.cli.world; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, check=True).stdout)
    assert not {"torch", "diffusers", "transformers", "triton"} & set(modules)
