"""What the dataset view points out."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from framekiln.core.curate import review
from framekiln.core.data.load import find_sources
from framekiln.core.paths import Roots
from framekiln.core.progress import silent
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec

SPEC = MediaSpec(256)


def scene(seed, size=(400, 400)):
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, "grey")
    for _ in range(30):
        corner = rng.integers(0, size)
        box = [*(corner - 30), *(corner + rng.integers(10, 90, 2))]
        ImageDraw.Draw(image).ellipse(box, tuple(rng.integers(0, 256, 3).tolist()))
    return image


def reviewed(folder, images, **options):
    for name, image in images.items():
        (folder / name).parent.mkdir(exist_ok=True)
        image.save(folder / name)
        (folder / name).with_suffix(".txt").write_text("a scene")
    sources = find_sources(DatasetOptions(folder, **options), SPEC, Roots([folder], ""))
    found = review.review(sources, SPEC, None, silent)
    return {path.removeprefix(f"{folder}/"): findings for path, findings in found.files.items()}


@pytest.mark.parametrize(
    "copy",
    [
        lambda image: image.resize((300, 300)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.1),
        lambda image: image.crop((4, 4, 396, 396)),
    ],
    ids=["smaller", "brighter", "cropped"],
)
def test_only_a_near_copy_and_its_original_name_each_other(tmp_path, copy):
    found = reviewed(tmp_path, {f"{n}.png": scene(n) for n in range(12)} | {"copy.jpg": copy(scene(3))})
    assert {name: findings.warnings for name, findings in found.items() if findings.warnings} == {
        "3.png": {review.NEAR_COPY: "copy.jpg"},
        "copy.jpg": {review.NEAR_COPY: "3.png"},
    }
    assert found["3.png"].twins == found["copy.jpg"].twins is not None


def test_a_held_out_picture_that_repeats_a_training_one_is_pointed_out(tmp_path):
    copies = {f"{n}.jpg": scene(0).resize((400 - 8 * n, 400 - 8 * n)) for n in range(4)}
    found = reviewed(tmp_path, copies, validation_split=0.25)
    (held_out,) = (findings for findings in found.values() if findings.held_out)
    assert not found[held_out.warnings[review.LEAKS]].held_out
    assert sum(review.LEAKS in findings.warnings for findings in found.values()) == 1


def test_blur_smallness_and_damage_are_told_from_a_soft_background(tmp_path):
    portrait = scene(2).filter(ImageFilter.GaussianBlur(6))
    portrait.paste(scene(3).crop((0, 0, 150, 250)), (120, 100))
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    images = {"blurred.png": scene(0).filter(ImageFilter.GaussianBlur(3)), "small.png": scene(1).resize((64, 64))}
    found = reviewed(tmp_path, images | {"portrait.png": portrait, "plain.png": Image.new("RGB", (400, 400), "red")})
    assert {name: list(findings.warnings) for name, findings in found.items() if findings.warnings} == {
        "blurred.png": [review.BLURRED],
        "small.png": [review.SMALL],
        "broken.png": [review.SKIPPED],
    }


def test_the_crop_is_the_share_that_the_bucket_keeps(tmp_path):
    found = reviewed(tmp_path, {"wide.png": scene(0, (530, 400))})["wide.png"]
    width, height = map(int, found.facts.partition("→ ")[2].split("x"))
    assert found.size == (530, 400) and max(found.crop) == 1 > min(found.crop)
    assert 530 * found.crop[0] / (400 * found.crop[1]) == pytest.approx(width / height, rel=0.005)
