import json
import os
import threading

import pytest
from PIL import Image

from framekiln.core.data import load
from framekiln.core.data.load import fingerprint
from framekiln.core.media import probe


class Cancelled(BaseException):
    pass


@pytest.fixture
def memo_dir(tmp_path):
    return tmp_path / "memo"


@pytest.fixture
def opened(monkeypatch):
    """The names of the media and caption files that are read."""
    names = []
    probing, reading = probe.Prober.__call__, load.read_text

    def note(path):
        names.append(os.path.basename(path))
        return path

    monkeypatch.setattr(probe.Prober, "__call__", lambda self, path, check: probing(self, note(path), check))
    monkeypatch.setattr(load, "read_text", lambda path, limit: reading(note(path), limit))
    return names


def test_only_changed_files_are_opened_again(studio, memo_dir, opened):
    studio.picture("a.png", "café".encode("cp1252"))
    studio.clip("b.mp4", 30)
    studio.text("bad.png", "junk")
    files = sorted(studio.root.iterdir())
    arguments = {"video": True, "frame_extraction": "chunk", "memo_dir": memo_dir}
    first = studio.load(**arguments)
    opened.clear()
    assert studio.load(**arguments) == first and not opened
    studio.text("b.txt", "edited")
    assert studio.load(**arguments).items[-1].caption == "edited" and opened == ["b.txt"]
    assert sorted(studio.root.iterdir()) == files


@pytest.mark.skipif(os.name == "nt", reason="Windows reports no change time")
def test_an_edit_that_keeps_size_and_mtime_is_noticed(studio, memo_dir):
    picture = studio.picture("a.bmp", "red", image=Image.new("RGB", (64, 64), "red"))
    before, stamp = studio.load(memo_dir=memo_dir).items[0], fingerprint(studio.root)
    times = {path: path.stat() for path in (picture, picture.with_suffix(".txt"))}
    studio.picture("a.bmp", "tan", image=Image.new("RGB", (64, 64), "tan"))
    for path, status in times.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert path.stat().st_size == status.st_size
    after = studio.load(memo_dir=memo_dir).items[0]
    assert after.digest != before.digest and after.caption == "tan" and fingerprint(studio.root) != stamp


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b",64,64,", b",64,32,"),
        lambda data: data.replace(b'"version":"', b'"version":"9'),
        lambda data: b"[]",
    ],
)
def test_a_damaged_memo_costs_only_time(studio, memo_dir, opened, damage):
    studio.picture("a.png")
    first = studio.load(memo_dir=memo_dir)
    [memo] = memo_dir.iterdir()
    assert json.loads(memo.read_bytes())["version"]
    memo.write_bytes(damage(memo.read_bytes()))
    assert studio.load(memo_dir=memo_dir) == first and opened.count("a.png") == 2


def test_an_unwritable_memo_costs_only_time(studio, memo_dir):
    studio.picture("a.png")
    memo_dir.write_text("a file in the way")
    assert studio.load(memo_dir=memo_dir) == studio.load()


def test_a_cancel_stops_within_a_file_and_keeps_finished_work(studio, memo_dir, opened, monkeypatch):
    studio.picture("a.png")
    studio.picture("slow.png")
    finished, hashing = threading.Event(), probe.digest_of

    def endless(path, checkpoint):
        while path.endswith("slow.png") and not finished.wait(0.001):
            checkpoint()
        return hashing(path)

    def progress(stage, done, total):
        if stage == "Reading pictures" and done:
            raise Cancelled

    threads = threading.active_count()
    monkeypatch.setattr(probe, "digest_of", endless)
    with pytest.raises(Cancelled):
        studio.load(memo_dir=memo_dir, progress=progress)
    assert threading.active_count() == threads
    finished.set()
    assert len(studio.load(memo_dir=memo_dir).items) == 2 and opened.count("a.png") == 1


def test_the_fingerprint_follows_every_file_that_is_read(studio, opened):
    studio.picture("pics/a.png")
    studio.picture("masks/a.png", None)
    studio.text("meta.json", '{"listed/b.png": "b"}')
    config = "[[datasets]]\nimage_dir='pics'\nconditioning_data_dir='masks'\n[[datasets]]\nmetadata_file='meta.json'\n"
    source = studio.text("c.toml", config)
    seen = {fingerprint(source)}
    studio.text("pics/a_0064x0064_anima.npz", "a cache")
    assert fingerprint(source) in seen
    for change in (
        lambda: studio.text("pics/a.txt", "edited caption"),
        lambda: studio.picture("pics/a.png", None, size=(320, 320)),
        lambda: studio.picture("masks/a.png", None, size=(320, 320)),
        lambda: studio.picture("listed/b.png", None),
        lambda: studio.text("meta.json", '{"listed/b.png": "edited"}'),
        lambda: studio.picture("pics/new.png"),
        (studio.root / "pics/a.txt").unlink,
        lambda: studio.text("c.toml", "not toml"),
        source.unlink,
    ):
        change()
        assert fingerprint(source) not in seen
        seen.add(fingerprint(source))
    assert fingerprint(studio.root / "nul\0") and not opened
