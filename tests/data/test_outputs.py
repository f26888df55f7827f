"""What Framekiln writes is not trained on by accident."""

import pytest
from PIL import Image

from framekiln.core.data.report import describe, export
from framekiln.core.data.sheet import contact_sheet, save_sheet
from framekiln.core.media.charts import chart, labelled_rows, save_png
from framekiln.core.train.run.folder import WRITTEN_THROUGH

RUN = ["settings.json", "events.jsonl", "resume.state", "loss.png", "previews/step-000002-0.png"]
PICTURE = Image.new("RGB", (64, 64), "red")


def write(studio, folder, names):
    """Plain files, without the mark that `save_png` adds."""
    for name in (f"{folder}/{name}" for name in names):
        studio.picture(name, None) if name.endswith(".png") else studio.text(name, "{}")


def assert_left_out(studio, before, *names):
    dataset = studio.load(video=True)
    assert dataset.items == before.items and dataset.warnings == before.warnings
    assert studio.reasons(dataset) == dict.fromkeys(names, "Framekiln's own")
    assert "Framekiln's own" in describe(dataset)


@pytest.fixture
def before(studio):
    studio.picture("a.png")
    studio.picture("b.png", None)
    return studio.load(video=True)


@pytest.mark.parametrize("lost", [None, *RUN])
@pytest.mark.parametrize("folder", [".", "runs/first"])
def test_a_run_is_left_out_whichever_file_it_has_lost(studio, before, folder, lost):
    names = [name for name in RUN if name != lost]
    write(studio, folder, names)
    assert_left_out(studio, before, *(name.rpartition("/")[2] for name in names if name.endswith(".png")))


def test_no_record_of_a_run_is_taken_for_captions(studio, before):
    write(studio, ".", [name for name in WRITTEN_THROUGH if "." in name])
    assert studio.load(video=True).warnings == before.warnings


@pytest.mark.parametrize("folder", [".", "out"])
def test_caches_demos_and_samples_are_left_out(studio, before, folder):
    write(studio, folder, ["check.png", "latents/0.safetensors", "text/0.safetensors", "seed-7-001.png"])
    write(studio, folder, ["demo.png", "report.json", "ring-lora.safetensors", "world-0-001/00000.png"])
    studio.picture(f"{folder}/ring-dataset/ring-00.png")
    studio.clip(f"{folder}/seed-0-002.mp4", 5).with_suffix(".txt").unlink()
    names = ("check.png", "seed-7-001.png", "demo.png", "ring-dataset", "seed-0-002.mp4", "00000.png")
    assert_left_out(studio, before, *names)


def test_renamed_outputs_are_known_by_their_content(studio, before, tmp_path):
    save_sheet(before, studio.root / "1.png")
    save_sheet(studio.load(), studio.root / "1.png")
    contact_sheet(before).copy().save(studio.root / "2.png")
    save_png(studio.root / "3.png", chart("loss", "step", []))
    studio.text("3.txt", "a tagger captions everything")
    save_png(studio.root / "4.png", labelled_rows([("row", [PICTURE])]))
    save_png(studio.root / "5.png", PICTURE)
    export(before, tmp_path / "out")[0].rename(studio.root / "6.png")
    assert_left_out(studio, before, *(f"{number}.png" for number in range(1, 7)))


def test_samples_are_trained_on_where_that_is_plainly_meant(studio, before):
    for name in ("own/seed-0-001.png", "3_cat/seed-1-001.png", "reg/seed-2-001.png", "seed-3-001.png"):
        save_png(studio.path(name), PICTURE)
    studio.text("seed-3-001.txt", "captioned")
    assert studio.names(studio.load("own", allow_uncaptioned=True)) == ["seed-0-001.png"]
    assert studio.names(studio.load()) == ["a.png", "b.png", "seed-3-001.png", "seed-1-001.png", "seed-2-001.png"]


def test_a_users_pictures_with_our_names_are_trained_on(studio):
    write(studio, ".", ["loss.png", "check.png", "demo.png", "settings.json", "previews/a.png", "text/b.png"])
    assert len(studio.load(allow_uncaptioned=True).items) == 5
    write(studio, ".", RUN)
    assert studio.names(studio.load(allow_uncaptioned=True)) == ["check.png", "demo.png", "a.png", "b.png"]
