"""Decoding pictures and animations to what a viewer shows: upright, 8-bit sRGB."""

import io
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageFile

from ..held import patiently
from .limits import MAX_PIXELS, Unusable
from .types import MARK

# Named, so that a disguised file cannot reach a plug-in that starts another program, as EPS does.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JXL", "HEIF")
_ANIMATIONS = ("GIF", "WEBP", "PNG", "AVIF")
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class NotAPicture(Unusable):
    """The content is in none of the picture formats."""


class _WatchedFile(io.BufferedReader):
    """Notes a read past the end: other code in the process can tell Pillow to accept cut-off files silently."""

    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.ran_out |= bool(size) and not data
        return data


class Picture:
    """An open picture file. `remarks` lists what could not be honoured in the frames decoded so far."""

    def __init__(self, image: Image.Image, file: _WatchedFile) -> None:
        self._image = image
        self._file = file
        self.pixels = check_area(*image.size)
        self.mark = str(image.info.get(MARK, ""))[:16]
        self.remarks: set[str] = set()

    @property
    def animated(self) -> bool:
        with _decoding():
            return self._image.format in _ANIMATIONS and getattr(self._image, "is_animated", False)

    @property
    def frame_count(self) -> int:
        with _decoding():
            return getattr(self._image, "n_frames", 1)

    @property
    def milliseconds(self) -> float:
        """How long the frame decoded last is shown. Browsers give 100 ms to those that ask for 10 or less."""
        duration = self._image.info.get("duration") or 0
        return duration if duration > 10 else 100

    def draft(self, side: int) -> None:
        """Lets a JPEG decode at a fraction of its size, but no smaller than twice `side`."""
        scale = 2 * side / max(self._image.size)
        self._image.draft(None, (math.ceil(self._image.width * scale), math.ceil(self._image.height * scale)))

    def frame(self, index: int = 0) -> Image.Image:
        """An RGB image, or RGBA if the file has transparency."""
        with _decoding():
            if index != self._image.tell():
                self._image.seek(index)
            check_area(*self._image.size)
            self._file.ran_out = False
            self._image.load()
            if self._file.ran_out and ImageFile.LOAD_TRUNCATED_IMAGES:
                raise Unusable("damaged or cut off: the file ends early")
            image = self._to_srgb(_to_eight_bits(self._image))
            turn = self._turn()
            return image if turn is None else image.transpose(turn)

    def _turn(self) -> Image.Transpose | None:
        try:
            return _UPRIGHT.get(self._image.getexif().get(_ORIENTATION_TAG, 1))
        except Exception:
            self.remarks.add("Damaged EXIF data, so the rotation may be wrong")
            return None

    def _to_srgb(self, image: Image.Image) -> Image.Image:
        plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
        embedded = self._image.info.get("icc_profile")
        if not embedded:
            return plain
        try:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            mode = {"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip(), "RGB")
            if mode != "RGB" and image.mode not in (mode, f"{mode}A"):
                raise ValueError("the profile is for another colour space")
            transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
            if mode == "RGB" and _changes_nothing(transform):
                return plain
            managed = transform.apply((plain if mode == "RGB" else image).convert(mode))
        except (ImageCms.PyCMSError, ImportError, OSError, TypeError, ValueError):
            self.remarks.add("Unusable colour profile, read as sRGB")
            return plain
        if plain.mode == "RGBA":
            managed.putalpha(plain.getchannel("A"))
        return managed


@contextmanager
def opened(path: str | Path) -> Iterator[Picture]:
    """Open a picture by its content, whatever its name says."""
    Image.init()
    with _WatchedFile(patiently(lambda: io.FileIO(path))) as file:
        with _decoding():
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        with closing(image):
            yield Picture(image, file)


def check_area(width: int, height: int) -> int:
    if width * height > MAX_PIXELS:
        raise Unusable(f"too large: {width}x{height} is over {MAX_PIXELS:,} pixels")
    return width * height


def flatten(image: Image.Image, background: str = "white") -> Image.Image:
    """`image` as RGB without metadata, so that saving it cannot apply a rotation or a profile a second time."""
    if image.mode == "RGBA":
        flat = Image.new("RGB", image.size, background)
        flat.paste(image, mask=image)
        return flat
    image.info = {}
    return image


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Unusable:
        raise
    except Image.UnidentifiedImageError as error:
        raise NotAPicture("not a picture or clip: the content is in no known format") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Unusable(f"too large: {error}") from error
    except MemoryError as error:
        raise OSError("out of memory") from error
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types on damaged data.
        raise Unusable(f"damaged or cut off: {error}") from error


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """True for the many profiles that are sRGB, whatever their names say. Applying one is slow and adds rounding."""
    colours = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 51
    return bool(np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max() <= 1)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, dtype=np.float32)
    white = 1.0 if image.mode == "F" else 65535.0
    grey = Image.fromarray((np.nan_to_num(values / white).clip(0, 1) * 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray((values != image.info["transparency"]).astype(np.uint8) * 255))
    return grey
