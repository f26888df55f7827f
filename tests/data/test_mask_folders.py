"""Masks in a folder of their own."""

import json

import numpy as np
import pytest
from PIL import Image

from framekiln.core.data.pixels import load_mask

WEIGHTS = np.tril(np.full((64, 64), 255, np.uint8))


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("a.jpg", "masks/a.png"),
        ("5_x/a.jpg", "5_x/Mask/A.PNG"),
        ("images/a.jpg", "mask_images/a.jpg.png"),
        ("cats/a.jpg", "masks/cats/a_mask.png"),
    ],
)
def test_a_folder_of_masks_is_paired_by_names(studio, picture, mask):
    studio.picture(picture)
    studio.picture(mask, None, image=Image.fromarray(WEIGHTS))
    dataset = studio.load()
    [item] = dataset.items
    assert np.array_equal(load_mask(item), WEIGHTS) and not dataset.skipped


def test_missing_bad_and_leftover_masks_are_named(studio):
    for name in "abcde":
        studio.picture(f"{name}.png")
    for name in ("masks/a.png", "masks/gone.png", "masks/d.png", "d-masklabel.png"):
        studio.picture(name, None)
    studio.picture("masks/c.png", None, size=(64, 32))
    dataset = studio.load()
    masks = {item.path.stem: item.mask and item.mask.path.name for item in dataset.items}
    assert masks == {"a": "a.png", "b": None, "d": "d-masklabel.png", "e": None}
    assert studio.reasons(dataset) == {"c.png": "bad mask", "d.png": "unused mask", "gone.png": "unused mask"}
    assert studio.warned(dataset, "No mask", "(2): b.png, e.png")


def test_a_clip_takes_one_still_mask_in_all_its_windows(studio):
    studio.clip("a.mp4", 10)
    studio.clip("masks/a.mp4", 10).with_suffix(".txt").unlink()
    studio.picture("masks/a.png", None, image=Image.fromarray(WEIGHTS))
    dataset = studio.load(video=True, frame_extraction="chunk")
    assert [item.start for item in dataset.items] == [0, 5] and studio.reasons(dataset) == {"a.mp4": "unused mask"}
    assert all(np.array_equal(load_mask(item), WEIGHTS) for item in dataset.items)


def test_a_pair_may_have_a_mask(studio):
    studio.picture("after/a.png")
    for folder in ("before", "masks"):
        studio.picture(f"{folder}/a.png", None)
    [item] = studio.load(references=1).items
    assert (item.mask.path.parent.name, item.references[0].path.parent.name) == ("masks", "before")


def test_a_configs_masks_inside_its_folder_are_not_listed_as_skipped(studio):
    studio.picture("pics/a.png")
    mask = studio.picture("pics/masks/a.png", None)
    job = {"datasets": [{"folder_path": "pics", "mask_path": "pics/masks"}]}
    dataset = studio.load(studio.text("job.json", json.dumps(job)))
    assert [item.mask.path for item in dataset.items] == [mask] and not dataset.skipped
