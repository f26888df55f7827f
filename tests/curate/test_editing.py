"""Changing captions and leaving files out, as training then reads them."""

import errno
import os

import pytest
from kit import pictures
from PIL import Image

from framekiln.core.curate.editing import CaptionEditor, ChangedOnDisk, leave_out
from framekiln.core.curate.inventory import inventory
from framekiln.core.data.load import find_sources, load_dataset
from framekiln.core.errors import KilnError
from framekiln.core.paths import Roots
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec

SPEC = MediaSpec(64)


@pytest.fixture
def folder(tmp_path):
    return pictures(tmp_path / "root" / "set", 3)


@pytest.fixture
def roots(folder):
    return Roots([folder.parent], "move it")


def captions(folder):
    entries = inventory(find_sources(DatasetOptions(folder), SPEC, Roots([folder], "")))
    return {os.path.basename(entry.source.media.path): entry.caption for entry in entries}


def trained(folder):
    return {item.path.name: item for item in load_dataset(DatasetOptions(folder), SPEC).items}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edit_is_plain_utf8_and_the_old_file_is_kept(folder, roots, encoding):
    (file := folder / "0.txt").write_bytes(old := "un café\r\n".encode(encoding))
    assert CaptionEditor(roots).save(file, "un thé\r\n猫\n", captions(folder)["0.png"].text) == "un thé\n猫"
    assert file.read_bytes() == "un thé\n猫".encode() and contents(folder / ".previous") == {"0-001.txt": old}
    assert len(trained(folder)) == 3


def test_a_caption_that_changed_since_it_was_read_is_left_alone(folder, roots):
    was = captions(folder)["0.png"].text
    CaptionEditor(roots).save(folder / "0.txt", "first tab", was)
    for stale in (was, None):
        with pytest.raises(ChangedOnDisk) as clash:
            CaptionEditor(roots).save(folder / "0.txt", "second tab", stale)
        assert clash.value.text == (folder / "0.txt").read_text() == "first tab"


def test_namesakes_get_a_caption_each(folder, roots):
    for name in ("cat.png", "cat.jpg"):
        Image.new("RGB", (64, 64), "red").save(folder / name)
    for name in ("cat.png", "cat.jpg"):
        CaptionEditor(roots).save(folder / os.path.basename(captions(folder)[name].file), f"of {name}", None)
    assert [captions(folder)[name].text for name in ("cat.png", "cat.jpg")] == ["of cat.png", "of cat.jpg"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("notes.txt", "a", "not the caption of a picture"),
        ("0.py", "a", "not the caption of a picture"),
        ("0.png", "a", "not the caption of a picture"),
        ("../../0.txt", "a", "outside the allowed folders"),
        ("0.txt", "a" * 70_000, "over 65,536 bytes"),
        ("0.txt", "a\0b", "control character"),
    ],
    ids=lambda value: value[:12],
)
def test_only_a_caption_is_written(folder, roots, tmp_path, name, text, said):
    before = contents(tmp_path)
    with pytest.raises(KilnError, match=said):
        CaptionEditor(roots).save(folder / name, text, captions(folder)["0.png"].text if name == "0.txt" else None)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_caption_whole(folder, roots, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, was = contents(folder), captions(folder)["0.png"].text
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KilnError, match="No space left on device"):
        CaptionEditor(roots).save(folder / "0.txt", "new", was)
    assert contents(folder) == before


def test_a_file_that_is_left_out_keeps_its_caption_and_mask_and_comes_back_as_it_was(folder, roots):
    Image.new("L", (64, 64), 255).save(folder / "0-masklabel.png")
    before, items = contents(folder), trained(folder)
    for _ in range(2):
        leave_out(folder / "0.png", True, roots)
    assert set(trained(folder)) == {"1.png", "2.png"} and set(captions(folder)) == {"0.png", "1.png", "2.png"}
    assert captions(folder)["0.png"].text == before["0.txt"].decode()
    leave_out(folder / "0.png", False, roots)
    assert contents(folder) == before and trained(folder) == items


def test_taking_back_does_not_replace_a_newer_namesake(folder, roots):
    leave_out(folder / "0.png", True, roots)
    Image.new("RGB", (64, 64)).save(folder / "0.png")
    before = contents(folder)
    for out in (True, False):
        with pytest.raises(KilnError, match="both exist"):
            leave_out(folder / "0.png", out, roots)
    assert contents(folder) == before
