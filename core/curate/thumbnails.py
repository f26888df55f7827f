"""One small picture that stands for a picture or a clip."""

import io
from contextlib import closing
from pathlib import Path

from PIL import Image

from ..media import clips, pictures
from ..media.limits import MAX_PICTURE_BYTES, check_bytes


def thumbnail(path: str | Path, side: int) -> Image.Image:
    """As a viewer shows it, and no longer than `side`. A clip's is its first frame. Raises `Unusable`."""
    try:
        with pictures.opened(path) as picture:
            check_bytes(Path(path).stat().st_size, MAX_PICTURE_BYTES)
            picture.draft(side)
            image = pictures.flatten(picture.frame())
    except pictures.NotAPicture:
        with closing(clips.read_frames(Path(path), [0], None)) as frames:
            image = next(frames)
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return image


def thumbnail_jpeg(path: Path, side: int) -> bytes:
    thumbnail(path, side).save(data := io.BytesIO(), "JPEG", quality=88)
    return data.getvalue()
