"""An item's pixels and loss weights exactly as they are trained on, and the keys that identify them."""

import hashlib
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import KilnError
from ..media import clips, pictures
from ..media.limits import MAX_PICTURE_BYTES, Unusable, check_bytes
from ..media.probe import digest_of
from ..media.types import Size
from .items.buckets import cover
from .sources.scan import stamp_of
from .types import Item

PREPROCESSING_VERSION = 1
"""Raise this with any change that alters the pixels of an existing item."""

_FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "nearest": Image.Resampling.NEAREST,
    **dict.fromkeys(("bilinear", "linear"), Image.Resampling.BILINEAR),
    **dict.fromkeys(("bicubic", "cubic"), Image.Resampling.BICUBIC),
    **dict.fromkeys(("area", "box"), Image.Resampling.BOX),
}


def load_pixels(item: Item) -> np.ndarray:
    """uint8 [frames, height, width, 3] at the bucket's size, unflipped."""
    shown = _source_frames(item) or (0,)
    wanted = sorted(set(shown))
    pixels = np.empty((len(shown), item.bucket[1], item.bucket[0], 3), np.uint8)
    with reading(item.path), closing(_images(item, wanted)) as images:
        for number, image in zip(wanted, images, strict=True):
            fitted = _crop(pictures.flatten(image), _resized(item), item.bucket, _FILTERS[item.interpolation])
            pixels[np.equal(shown, number)] = np.asarray(fitted)
    return pixels


def load_mask(item: Item) -> np.ndarray | None:
    """uint8 [height, width] loss weights, where 255 counts fully. None if every pixel does."""
    if item.mask is None:
        return None
    with reading(item.mask.path):
        image = _unchanged_picture(item.mask.path, item.mask.digest)
    weights = image.getchannel("A") if item.mask.alpha else pictures.flatten(image, "black").getchannel("R")
    # Bilinear weights are never negative, so no ringing leaks into what is masked out.
    return np.array(_crop(weights, _resized(item), item.bucket, Image.Resampling.BILINEAR))


def reference_items(item: Item) -> list[Item]:
    """Each reference as a still, for `load_pixels` and `pixel_key`."""
    return [
        Item(
            each.path,
            each.digest,
            each.size,
            each.bucket,
            "",
            ("",),
            resized=each.resized,
            interpolation=item.interpolation,
        )
        for each in item.references
    ]


def pixel_key(item: Item) -> str:
    """Equal keys mean equal `load_pixels`. The source frames stand for the window and the frame-rate rule."""
    return _key("pixels", item.digest, item.bucket, _resized(item), item.interpolation, _source_frames(item))


def mask_key(item: Item) -> str | None:
    """Equal keys mean equal `load_mask`."""
    if item.mask is None:
        return None
    return _key("mask", item.mask.digest, item.mask.alpha, item.bucket, _resized(item))


def open_picture(path: Path) -> Image.Image:
    """The picture as a viewer shows it, in RGB on white."""
    try:
        if not os.path.isfile(path):
            raise Unusable("there is no such file")
        check_bytes(os.path.getsize(path), MAX_PICTURE_BYTES)
        with pictures.opened(path) as picture:
            return pictures.flatten(picture.frame())
    except (Unusable, OSError) as error:
        raise KilnError(f"Cannot use the picture {path} ({error}): choose a whole PNG, JPEG or WebP file.") from error


def fit(image: Image.Image, size: Size) -> Image.Image:
    """Scale `image` to cover `size`, and crop the centre."""
    return _crop(image, cover(image.size, size), size, Image.Resampling.LANCZOS)


def _crop(image: Image.Image, resized: Size, bucket: Size, resampling: Image.Resampling) -> Image.Image:
    """Resize and crop in one pass, so a very long picture is never enlarged whole."""
    left, top = (resized[0] - bucket[0]) // 2, (resized[1] - bucket[1]) // 2
    box = (
        left * image.width / resized[0],
        top * image.height / resized[1],
        (left + bucket[0]) * image.width / resized[0],
        (top + bucket[1]) * image.height / resized[1],
    )
    return image.resize(bucket, resampling, box)


def _resized(item: Item) -> Size:
    return item.resized or cover(item.size, item.bucket)


def _source_frames(item: Item) -> tuple[int, ...]:
    return item.timeline[item.start : item.start + item.frames]


def _key(*parts: object) -> str:
    return hashlib.sha256(repr((PREPROCESSING_VERSION, *parts)).encode()).hexdigest()


def _images(item: Item, wanted: list[int]) -> Generator[Image.Image, None, None]:
    if item.frame_files:
        yield from (_unchanged_picture(*item.frame_files[number]) for number in wanted)
    elif not item.timeline:
        yield _unchanged_picture(item.path, item.digest)
    else:
        with unchanged(item.path, item.digest, item.stamp):
            try:
                with pictures.opened(item.path) as animation:
                    yield from map(animation.frame, wanted)
            except pictures.NotAPicture:
                yield from clips.read_frames(item.path, wanted, item.keyframe)


def _unchanged_picture(path: Path, digest: str) -> Image.Image:
    with unchanged(path, digest), pictures.opened(path) as picture:
        return picture.frame()


@contextmanager
def unchanged(path: Path, digest: str, stamp: str = "") -> Iterator[None]:
    """Make sure that what the block reads is what was hashed. `stamp` saves hashing a clip for each window."""
    before = stamp_of(os.stat(path))
    if before == stamp or (os.path.isfile(path) and digest_of(path) == digest):
        yield
        if stamp_of(os.stat(path)) == before:
            return
    raise KilnError(f"{path} has changed since the dataset was read: load the dataset again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Unusable, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KilnError(f"Cannot read {path} any more ({cause}): load the dataset again.") from error
