"""Zips and single files on their way into a dataset."""

import errno
import os
import shutil
import stat
from types import SimpleNamespace
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile, ZipInfo

import pytest

from framekiln.core.curate import archives
from framekiln.core.curate.archives import unpack
from framekiln.core.curate.uploads import Inbox, Receipt
from framekiln.core.errors import KilnError
from framekiln.core.paths import Roots


@pytest.fixture
def inbox(tmp_path):
    (folder := tmp_path / "root" / "set").mkdir(parents=True)
    return Inbox(folder, Roots([folder.parent], "move it"))


@pytest.fixture
def zipped(tmp_path_factory):
    def make(members, method=ZIP_DEFLATED):
        with ZipFile(file := tmp_path_factory.mktemp("zips") / "a.zip", "w", method) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return file

    return make


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_zip_gives_its_media_and_captions_and_names_the_rest(inbox, zipped):
    link = ZipInfo("link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    taken = {"猫/a.PNG": b"1", "猫/a.txt": b"2", "b.mp4": b"3"}
    others = {"__MACOSX/._a.png": b"", ".DS_Store": b"", "run.py": b"", "B.mp4": b"4", link: b"../../secret"}
    receipt = unpack(zipped(taken | others | {"empty/": b"", "windows\\c.jpg": b"5"}), "a.zip", inbox, None)
    assert contents(inbox.folder) == taken | {"windows/c.jpg": b"5"}
    assert set(receipt.not_taken) == {"__MACOSX/._a.png", ".DS_Store", "run.py", "B.mp4", "link.png"}


def test_a_clash_is_asked_about_and_what_is_replaced_is_kept(inbox, zipped):
    unpack(zipped(old := {"a.png": b"old", "same.png": b"same"}), "a.zip", inbox, None)
    new = zipped({"a.png": b"new", "a.txt": b"of the new one", "same.png": b"same", "b.png": b"b"})
    assert unpack(new, "a.zip", inbox, None).clashes == ["a.png"] and contents(inbox.folder) == old
    assert unpack(new, "a.zip", inbox, False) == Receipt(["b.png"], ["same.png"], ["a.png", "a.txt"])
    assert unpack(new, "a.zip", inbox, True).added == ["a.png", "a.txt"]
    assert (inbox.folder / "a.png").read_bytes() == b"new"
    assert contents(inbox.folder / ".previous") == {"a-001.png.bak": b"old"}


@pytest.mark.parametrize(
    "name", ["../b.png", "in/../../b.png", "..\\b.png", ".. /b.png", "/b.png", "C:\\b.png", "\\\\host\\share\\b.png"]
)
def test_a_path_that_leads_out_refuses_the_whole_zip(inbox, zipped, tmp_path, name):
    with pytest.raises(KilnError, match=r"a\.zip holds .* a path that leads out"):
        unpack(zipped({"a.png": b"1", name: b"2"}), "a.zip", inbox, True)
    assert not contents(tmp_path)


def test_a_link_in_the_folder_is_not_followed_out(inbox, zipped, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (inbox.folder / "door").symlink_to(outside)
    (inbox.folder / "a.png").symlink_to(outside / "a.png")
    receipt = unpack(zipped({"door/b.png": b"1", "a.png": b"2"}), "a.zip", inbox, True)
    assert set(receipt.not_taken) == {"door/b.png", "a.png"} and not contents(outside)


@pytest.mark.parametrize("name", ["NUL.png", "con/a.png", "com1.txt", "x" * 300 + ".png"], ids=lambda name: name[:9])
def test_a_name_that_windows_reserves_is_not_taken(inbox, zipped, name):
    assert list(unpack(zipped({name: b"1"}), "a.zip", inbox, None).not_taken) == [name] and not contents(inbox.folder)


def test_a_sign_that_windows_forbids_becomes_its_wide_form(inbox, zipped):
    unpack(zipped({"a:b?.png": b"1", "a:b?.txt": b"2"}), "a.zip", inbox, None)
    assert set(contents(inbox.folder)) == {"a\uff1ab\uff1f.png", "a\uff1ab\uff1f.txt"}


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda zipped: zipped({"a.bmp": bytes(70 * 1024**2)}), "over 100 times its size"),
        (lambda zipped: zipped({"a.png": b"1", "a.txt": b"a" * 70_000}), "a.txt in a.zip is over 65,536 bytes"),
        (lambda zipped: zipped({f"{n}.png": b"" for n in range(11)}), "over 10 files"),
        (lambda zipped: zipped({"a.png": b"1"}, ZIP_BZIP2), "not compressed with Deflate"),
    ],
    ids=["expansion", "member", "count", "method"],
)
def test_a_zip_over_a_limit_is_refused_before_anything_is_written(inbox, zipped, monkeypatch, make, said):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 10)
    with pytest.raises(KilnError, match=said):
        unpack(make(zipped), "a.zip", inbox, None)
    assert not contents(inbox.folder)


def test_a_member_that_is_longer_than_it_claims_is_not_taken(inbox, zipped):
    data = bytearray((file := zipped({"a.png": bytes(10**6), "b.png": b"1"})).read_bytes())
    size_field = data.index(b"PK\x01\x02") + 24
    data[size_field : size_field + 4] = (10).to_bytes(4, "little")
    file.write_bytes(data)
    assert "damaged in a.zip" in unpack(file, "a.zip", inbox, None).not_taken["a.png"]
    assert contents(inbox.folder) == {"b.png": b"1"}


def test_a_cut_zip_is_refused(inbox, zipped):
    (file := zipped({"a.png": os.urandom(1000)})).write_bytes(file.read_bytes()[:500])
    with pytest.raises(KilnError, match="cannot be read as a zip"):
        unpack(file, "a.zip", inbox, None)


def test_a_disk_without_room_is_refused_at_once(inbox, zipped, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100 * 1024**2))
    with pytest.raises(KilnError, match=r"has 100 MiB free, too little for a\.zip"):
        unpack(zipped({"a.png": b"1"}), "a.zip", inbox, None)
    assert not contents(inbox.folder)


def test_a_disk_that_fills_midway_leaves_only_whole_files(inbox, zipped, monkeypatch):
    (inbox.folder / "b.png").write_bytes(b"old")
    room = iter([True])

    def sync(descriptor):
        if not next(room, False):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(KilnError, match=r"stopped after 1 whole file.*b\.png.*No space left"):
        unpack(zipped({"a.png": b"1", "b.png": b"2"}), "a.zip", inbox, True)
    assert contents(inbox.folder) == {"a.png": b"1", "b.png": b"old"}
