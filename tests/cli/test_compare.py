"""`framekiln compare` on our families, and what samples say of themselves."""

import shutil
from pathlib import Path

import av
import kit
import numpy as np
import pytest
import torch
from kit import command
from PIL import Image, ImageDraw

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.media.labels import Lettering
from framekiln.core.media.parameters import lora_name
from framekiln.core.pipeline.compare.columns import columns_of
from framekiln.core.report import Report
from framekiln.core.settings.compare import parse_strengths
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run
from framekiln.core.weights.spec import NetworkSpec

SMALL = ("--device", "cpu", "--steps", 2, "--width", 32, "--height", 32, "--cfg", 1)
ANIMA = ("--model", "tiny-anima", *SMALL)


def trained(folder, name, source, **settings):
    model, run = open_model(name), Run(folder / "my run")
    cache = kit.cached(model, source, folder / "cache", resolution=32)
    quick = {"rank": 2, "blocks": "1", "learning_rate": 0.05, "gradient_checkpointing": False}
    list(kit.training(model, cache, TrainSettings(**quick | settings), run))
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    source = kit.pictures(folder / "pictures", 2, (32, 32))
    return trained(folder, "tiny-anima", source, steps=3, save_every=2, seed=7, preview_prompts=("a ring --s 1",))


def test_a_grids_cells_are_the_pictures_sampled_one_at_a_time(run, tmp_path, capsys, monkeypatch):
    loads, load = [], NetworkSpec.load
    monkeypatch.setattr(NetworkSpec, "load", lambda spec, *given: loads.append(spec.digest) or load(spec, *given))
    prompts = ("--prompt", "a red ring", "--prompt", "a blue 猫 --d 5", "--seed", 3, "--strength", 0.5, 1)
    made = command(capsys, "compare", *ANIMA, "--run", run.folder, *prompts, "--out", tmp_path / "grid.png")
    assert len(loads) == len(set(loads)) and made["picture"] == str(tmp_path / "grid.png")
    grid, cells = Image.open(made["picture"]), made["cells"]
    assert [cell["step"] for cell in cells] == [0, 2, 3] * 4 and [cell["seed"] for cell in cells] == [3] * 6 + [5] * 6
    assert len({grid.crop(cell["box"]).tobytes() for cell in cells}) == 10

    for cell in (cells[place] for place in (1, 3, 5, 6, 8, 10)):
        lora = ("--lora", cell["lora"], "--lora-strength", cell["strength"]) if cell["lora"] else ()
        asked = ("--prompt", cell["prompt"], "--seed", cell["seed"], "--out", tmp_path, "--profiles", tmp_path)
        (alone,) = command(capsys, "sample", *ANIMA, *asked, *lora)["files"]
        assert np.array_equal(grid.crop(cell["box"]), Image.open(alone))

    recorded = grid.info["parameters"]
    assert "my run/checkpoints/step-000002.safetensors: 0.5" in recorded and "my run/lora.safetensors: 1" in recorded
    assert "a blue 猫 --d 5 (seed 5, strength 0.5)" in recorded and run.folder.parent.name not in recorded


def test_a_damaged_checkpoint_and_a_users_picture_are_spared(run, tmp_path, capsys):
    run = Run(Path(shutil.copytree(run.folder, tmp_path / "copy")))
    run.checkpoint(1).write_bytes(b"cut short")
    kit.saved({"lora_unet_other.lora_down.weight": torch.ones(1, 1)}, run.checkpoint(2))
    Image.new("RGB", (8, 8)).save(tmp_path / "mine.png")
    made = command(capsys, "compare", *ANIMA, "--run", run.folder, "--lora", run.lora, "--out", tmp_path / "mine.png")
    assert [(cell["prompt"], cell["failed"]) for cell in made["cells"]] == [("a ring", each) for each in (0, 1, 0)]
    assert {cell["seed"] for cell in made["cells"]} == {7}
    notes = " ".join(made["notes"])
    assert "step-000001.safetensors is damaged" in notes and "Step 2 at strength 1 failed" in notes
    assert Path(made["picture"]).name == "mine-001.png" and Image.open(tmp_path / "mine.png").size == (8, 8)
    again = command(capsys, "compare", *ANIMA, "--run", run.folder, "--out", made["picture"], "--checkpoints", "last")
    assert again["picture"] == made["picture"] and "every cell" not in notes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--checkpoints", "7"), "no checkpoint of step 7: choose among 2, 3"),
        (("--checkpoints", "best"), "has no best checkpoint"),
        (("--checkpoints", "first"), "checkpoints holds 'first'"),
        (("--strength", "nan"), "LoRA strength is nan"),
        (("--strength", *(n / 10 for n in range(200))), "600 cells"),
        (("--prompt", "a ring --w 50"), "not a multiple of 16"),
        (("--out", "grid.jpg"), "name a .png file"),
        (("--run", Path(__file__).parent), "is not a run"),
        (("--model", "tiny-hunyuan15"), "HunyuanVideo"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(run, tmp_path, capsys, monkeypatch, flags, words):
    monkeypatch.delattr(NetworkSpec, "load")
    asked = ("compare", *ANIMA, "--run", run.folder, "--out", tmp_path / "grid.png", *flags)
    assert words in command(capsys, *asked, status=2)


def test_a_long_run_is_shown_from_end_to_end(run, tmp_path):
    run = Run(Path(shutil.copytree(run.folder, tmp_path / "copy")))
    for step in range(4, 25):
        shutil.copyfile(run.lora, run.checkpoint(step))
    assert [column.step for column in columns_of([run], [], Report())] == [0, 5, 9, 13, 17, 21, 24]
    assert [column.step for column in columns_of([run], ["last", "6", "0"], Report())] == [0, 6, 24]


def test_a_grid_of_clips_is_a_video(tmp_path, capsys):
    run = trained(tmp_path, "tiny-hunyuan15", kit.clips(tmp_path / "clips", 1), steps=1)
    asked = ("--model", "tiny-hunyuan15", *SMALL, "--frames", 5, "--prompt", "a red circle")
    made = command(capsys, "compare", *asked, "--run", run.folder, "--out", tmp_path / "grid.png")
    (alone,) = command(capsys, "sample", *asked, "--lora", run.lora, "--out", tmp_path, "--profiles", tmp_path)["files"]

    def frames(file):
        with av.open(file) as video:
            assert "my run/lora.safetensors: 1" in video.metadata["comment"]
            return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]).astype(float)

    grid, own = frames(made["picture"]), frames(alone)
    base, last = (abs(grid[:, y:y2, x:x2] - own).mean() for x, y, x2, y2 in (cell["box"] for cell in made["cells"]))
    assert made["picture"].endswith("grid.mp4") and len(grid) == 5 and last < base / 2  # H.264 is lossy.


def test_previews_name_their_lora_and_no_file_names_a_users_folder(run, tmp_path):
    before, after = (Image.open(run.preview(step, 0, ".png")).info["parameters"] for step in (0, 2))
    assert "LoRAs" not in before and after.startswith("a ring\n") and "Seed: 7" in after
    assert 'LoRAs: "my run/checkpoints/step-000002.safetensors: 1"' in after
    assert lora_name(tmp_path / "alice" / "style.safetensors") == "style.safetensors"


def test_strengths_are_read_one_way_or_refused():
    assert parse_strengths(" 0.5,1 -1, ") == (0.5, 1, -1) and parse_strengths("") == (1,)
    for text in ("0,5", "half"):
        with pytest.raises(KilnError, match="strengths is"):
            parse_strengths(text)


def test_no_two_texts_look_alike_and_none_leaves_its_width():
    def drawn(text):
        picture, letters = Image.new("L", (400, 80)), Lettering(14)
        letters.draw(ImageDraw.Draw(picture), (0, 0), letters.lines(text, 200, 3), 255)
        assert 0 < picture.getbbox()[2] <= 202 and picture.getbbox()[3] <= 3 * letters.line_height
        return picture.tobytes()

    texts = ["猫", "犬", "ж", "ש", "\U000e1000", "\U000e1001", "a\x1b", "a\ud800", "word " * 999, "w" * 999]
    assert len(set(map(drawn, texts))) == len(texts)
