import os
import sys

import pytest

from framekiln.core.data import limits
from framekiln.core.errors import KilnError


def test_nested_folders_load_in_a_stable_order_without_litter(studio):
    for name in ("b.png", "z/deep/d.png", "a.png", "m/c.png", ".git/x.png", "__MACOSX/y.png", "._a.png"):
        studio.picture(name, format="PNG")
    studio.text("Thumbs.db", b"\0\1")
    dataset = studio.load()
    assert studio.names(dataset) == ["a.png", "b.png", "c.png", "d.png"]
    assert dataset.skipped == dataset.warnings == ()


def test_numbered_folders_give_repeats_and_class_tokens(studio):
    studio.picture("10_ohwx red_fox/a.png", None)
    studio.picture("10_ohwx red_fox/more/b.png", "own caption")
    studio.picture("0_off/c.png")
    studio.picture("2024_trip/d.png", "trip")
    dataset = studio.load()
    assert [(item.repeats, item.caption) for item in dataset.items] == [
        (10, "ohwx red_fox"),
        (10, "own caption"),
        (1, "trip"),
    ]
    assert studio.reasons(dataset) == {"c.png": "switched off"}
    assert studio.warned(dataset, "date", "2024_trip")


def test_a_reg_folder_is_regularisation_and_gets_no_trigger(studio):
    studio.picture("img/6_ohwx dog/a.png", "sitting")
    studio.picture("reg/1_dog/b.png", None)
    studio.picture("reg/1_dog/c.png", None)
    dataset = studio.load(trigger_word="ohwx")
    assert [(item.repeats, item.caption) for item in dataset.items] == [(6, "ohwx, sitting"), (3, "dog"), (3, "dog")]


def test_caption_files_are_found_by_either_name_in_any_case(studio):
    for name in ("a.png", "b.png", "c.png", "twin.png", "twin.jpg", "v1.5.png"):
        studio.picture(name, None)
    for name in ("a.png.txt", "B.TXT", "c.caption", "twin.txt", "twin.jpg.txt", "v1.5.txt", "gone.txt"):
        studio.text(name, name)
    dataset = studio.load()
    assert [item.caption for item in dataset.items] == [
        "a.png.txt",
        "B.TXT",
        "c.caption",
        "twin.jpg.txt",
        "twin.txt",
        "v1.5.txt",
    ]
    assert studio.warned(dataset, "no picture or clip uses (1): gone.txt")
    assert studio.warned(dataset, "share a name", "(1): twin.png")


def test_no_captions_at_all_stops_unless_allowed(studio):
    studio.picture("a.png", None)
    studio.picture("b.png", " \n")
    with pytest.raises(KilnError, match="No caption was found"):
        studio.load(trigger_word="ohwx")
    dataset = studio.load(trigger_word="ohwx", allow_uncaptioned=True)
    assert [item.variants for item in dataset.items] == [("ohwx",), ("ohwx",)]
    assert studio.warned(dataset, "No caption", "a.png") and studio.warned(dataset, "Blank", "b.png")


def test_bad_files_are_skipped_by_reason_and_alone_are_an_error(studio):
    whole = studio.picture("good.jpg", size=(256, 256)).read_bytes()
    studio.text("cut.jpg", whole[:-200])
    studio.text("header.jpg", whole[:12])
    studio.text("empty.png", b"")
    studio.text("page.png", "<html>Not found</html>")
    studio.text("phone.heic", b"\0\0\0\x18ftypheic" + bytes(64))
    studio.picture("icon.png", size=(8, 64))
    studio.picture("wordy.png", "x" * (limits.MAX_CAPTION_BYTES + 1))
    studio.text("layers.psd", b"8BPS")
    dataset = studio.load()
    assert studio.names(dataset) == ["good.jpg"]
    assert studio.reasons(dataset) == {
        "cut.jpg": "damaged or cut off",
        "header.jpg": "damaged or cut off",
        "empty.png": "empty file",
        "page.png": "not a picture or clip",
        "phone.heic": "unsupported format",
        "icon.png": "too small",
        "wordy.png": "bad caption",
    }
    assert studio.warned(dataset, "layers.psd")
    (studio.root / "good.jpg").unlink()
    with pytest.raises(KilnError, match=r"2 damaged or cut off, .*1 too small"):
        studio.load()


@pytest.mark.parametrize(
    ("source", "message"), [(".", "no pictures or clips"), ("gone", "does not exist"), ("notes.md", "is not a folder")]
)
def test_a_source_without_media_is_an_error(studio, source, message):
    studio.text("notes.md", "hello")
    with pytest.raises(KilnError, match=message):
        studio.load(source)


@pytest.mark.parametrize("resolution", [16, 32, 48, 64, 100, 1536])
def test_buckets_keep_the_area_at_any_resolution(studio, resolution):
    for size in ((300, 300), (333, 257), (200, 400), (2048, 64)):
        studio.picture(f"{size[0]}.png", size=size)
    dataset = studio.load(resolution=resolution)
    side = resolution // 16 * 16
    for item in dataset.items:
        width, height = item.bucket
        assert width % 16 == height % 16 == 0 and 0.7 * side**2 <= width * height <= side**2
    assert {item.path.name: item.bucket for item in dataset.items}["300.png"] == (side, side)
    assert studio.warned(dataset, "Heavy crop", "2048.png")
    assert studio.warned(dataset, "Upscaled", "300.png") == (resolution == 1536)
    assert studio.warned(dataset, "becomes 96x96") == (resolution == 100)


@pytest.mark.parametrize(
    "options",
    [
        {"resolution": 10**9},
        {"resolution": 8},
        {"resolution": 0},
        {"frames": -1},
        {"batch_size": 0},
        {"frame_stride": 0},
        {"frame_extraction": "all"},
        {"tag_dropout": float("nan")},
        {"caption_variants": 10**6},
        {"validation_split": 1.5},
    ],
    ids=str,
)
def test_absurd_options_are_refused_by_name(studio, options):
    studio.picture("a.png")
    with pytest.raises(KilnError, match=next(iter(options))):
        studio.load(**options)


def test_folder_depth_is_limited(studio):
    studio.picture("d/" * limits.MAX_DEPTH + "a.png")
    assert len(studio.load().items) == 1
    studio.picture("d/" * (limits.MAX_DEPTH + 1) + "a.png")
    with pytest.raises(KilnError, match="folders deep"):
        studio.load()


def test_link_loops_and_dead_links_end(studio):
    studio.picture("sub/a.png")
    studio.link("sub/up", studio.root)
    studio.link("sub/above", studio.root.parent)
    studio.link("self.png", studio.root / "self.png")
    studio.link("dead.png", studio.root / "gone.png")
    dataset = studio.load()
    assert studio.names(dataset) == ["a.png"]
    assert studio.reasons(dataset) == {"self.png": "unreadable", "dead.png": "unreadable"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs pipes and undecodable file names")
def test_pipes_are_not_opened_and_any_name_works(studio):
    os.mkfifo(studio.root / "pipe.png")
    studio.picture("a.png").rename(studio.root / os.fsdecode(b"caf\xe9.png"))
    dataset = studio.load(allow_uncaptioned=True, memo_dir=studio.root.parent / "memo")
    assert len(dataset.items) == 1 and studio.reasons(dataset) == {"pipe.png": "unreadable"}
    assert "caf?.png" in "".join(dataset.warnings)


def test_validation_holds_out_whole_files_by_seed_and_content(studio):
    for number in range(10):
        studio.picture(f"3_x/{number}.png")

    def held(seed):
        return {
            item.digest: item.repeats for item in studio.load(validation_split=0.3, seed=seed).items if item.validation
        }

    first = held(1)
    assert list(first.values()) == [1, 1, 1] and first != held(2)
    for number in range(10):
        (studio.root / f"3_x/{number}.png").rename(studio.root / f"3_x/renamed{9 - number}.png")
    assert held(1) == first
    with pytest.raises(KilnError, match="held out"):
        studio.load(validation_split=1.0)


def test_copies_are_named(studio):
    studio.text("b.png", studio.picture("a.png").read_bytes())
    assert studio.warned(studio.load(), "Exact copy", "b.png")
