import json

import numpy as np
import pytest
from PIL import Image

from framekiln.core.data.pixels import load_pixels
from framekiln.core.data.report import as_json, describe, export
from framekiln.core.data.sheet import contact_sheet
from framekiln.core.errors import KilnError


@pytest.fixture
def dataset(studio):
    studio.picture("3_x/twin.png", size=(90, 50))
    studio.picture("3_x/twin.jpg", size=(90, 50))
    studio.picture("3_x/猫.png", None)
    studio.clip("3_x/clip.mp4", 10)
    studio.text("3_x/empty.png", b"")
    return studio.load(video=True, batch_size=4, frame_extraction="chunk")


def test_the_text_gives_counts_buckets_skips_and_warnings(dataset):
    text = describe(dataset)
    assert text.startswith("5 items from 4 files: 15 samples in 5 steps per epoch.")
    for line in ("80x48: 2 items, 6 samples", "64x64, 5 frames: 2 items", "empty.png: empty file", *dataset.warnings):
        assert line in text


def test_json_and_export_show_what_is_trained_on(dataset, tmp_path):
    paths = export(dataset, tmp_path / "out")
    report = json.loads(json.dumps(as_json(dataset, paths)))
    assert len(set(paths)) == 5 and report["steps_per_epoch"] == 5
    assert report["skipped"] == [{"path": str(dataset.skipped[0].path), "reason": "empty file: it has 0 bytes"}]
    for item, row in zip(dataset.items, report["items"], strict=True):
        assert (row["path"], tuple(row["bucket"]), row["start"]) == (str(item.path), item.bucket, item.start)
        assert np.array_equal(Image.open(row["exported"]), load_pixels(item)[0])


def test_exports_neither_replace_nor_join_the_dataset(studio, dataset):
    for folder in (studio.root, studio.root / "3_x"):
        with pytest.raises(KilnError, match="holds files of the dataset"):
            export(dataset, folder)
    export(dataset, studio.root / "preview")
    again = studio.load(video=True, batch_size=4, frame_extraction="chunk")
    assert again.items == dataset.items and studio.reasons(again)["preview"] == "Framekiln's own"


def test_the_sheet_shows_the_real_crops_of_every_bucket(studio):
    for number in range(12):
        studio.picture(f"{number:02}.png")
    wide = Image.new("RGB", (512, 32), (255, 0, 0))
    wide.paste((0, 255, 0), (128, 0, 384, 32))
    studio.picture("05.png", image=wide)
    sheet = contact_sheet(studio.load(), limit=4)
    areas = {colour: count for count, colour in sheet.getcolors(sheet.width * sheet.height) if count > 5000}
    assert (0, 255, 0) in areas and (255, 0, 0) not in areas
    assert len(areas) == 4 + 1
