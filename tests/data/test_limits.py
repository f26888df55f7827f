import os
import sys

import pytest
from oracles import REPO

from framekiln.core.data import limits
from framekiln.core.data.pixels import open_picture
from framekiln.core.errors import KilnError

sparse = pytest.mark.skipif(sys.platform == "win32", reason="padding a file fills the disk there")


def stop_at_reading(stage, done, total):
    assert not stage.startswith("Reading"), "files are read before the refusal"


@sparse
@pytest.mark.parametrize("name", ["padded.png", "padded.webp", "png.mp4"])
def test_a_padded_picture_is_refused_unread(studio, name):
    studio.picture("good.png")
    os.truncate(padded := studio.picture(name, format="WEBP" if "webp" in name else "PNG"), 2**30 + 1)
    assert studio.reasons(studio.load(video=True)) == {name: "too large"}
    with pytest.raises(KilnError, match="too large"):
        open_picture(padded)


@sparse
def test_a_padded_clip_is_refused_unread(studio):
    studio.picture("good.png")
    os.truncate(studio.clip("padded.mp4", 5), 20 * 10**9)
    assert studio.reasons(studio.load(video=True)) == {"padded.mp4": "too large"}


@sparse
@pytest.mark.parametrize(("name", "limit"), [("a.yaml", 2**18), ("a.toml", 2**20), ("a.csv", 2**28)])
def test_an_oversized_config_is_refused_with_its_limit(studio, name, limit):
    os.truncate(source := studio.text(name, "a"), limit + 1)
    with pytest.raises(KilnError, match=f"{name}.*too large.*{limit:,}"):
        studio.load(source)


def test_an_epoch_of_absurd_length_is_refused_before_any_file_is_read(studio):
    studio.picture("pics/a.png")
    config = f"[[datasets]]\nimage_directory = 'pics'\nnum_repeats = {limits.MAX_REPEATS}\n" * 200
    with pytest.raises(KilnError, match=r"20,000,000 samples an epoch.*lower the repeats"):
        studio.config(config, progress=stop_at_reading)


def test_the_windows_of_clips_count_towards_an_epoch(studio):
    studio.clip("clips/a.mp4", 60)
    config = f"[[datasets]]\nvideo_directory = 'clips'\nresolution = 32\nnum_repeats = {limits.MAX_REPEATS}\n"
    with pytest.raises(KilnError, match="6,000,000 samples an epoch"):
        studio.config(config, video=True, frame_extraction="slide")


def test_the_manual_states_the_limits():
    from framekiln.core.media.limits import MAX_CLIP_BYTES, MAX_PICTURE_BYTES

    table = (REPO / "docs/datasets.md").read_text(encoding="utf-8").partition("## Limits")[2]
    assert f"{MAX_PICTURE_BYTES >> 30} GiB" in table and f"{MAX_CLIP_BYTES >> 30} GiB" in table
    assert f"{limits.MAX_CAPTION_BYTES >> 10} KiB" in table and f"{limits.MAX_YAML_BYTES >> 10} KiB" in table
    assert f"{limits.MAX_EPOCH_SAMPLES // 10**6} million samples" in table
