"""Sizes, times and file types. Imports nothing heavy."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

Size = tuple[int, int]
"""Width, height."""

MICROSECONDS = 1_000_000

MARK = "Framekiln"
"""The PNG text by which a dataset knows our outputs. Its value is one of the next two."""
CHART_MARK = "chart"
PICTURE_MARK = "picture"

PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl", ".gif"),
    *(".apng", ".jfif", ".jpe", ".tif", ".tiff", ".heic", ".heif"),
)
CLIP_SUFFIXES = (
    *(".mp4", ".webm", ".avi", ".mkv", ".mov", ".flv", ".wmv", ".m4v", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".ogv", ".3gp", ".mxf"),
)
MEDIA_SUFFIXES = frozenset(PICTURE_SUFFIXES + CLIP_SUFFIXES)


class Sound(NamedTuple):
    samples: "np.ndarray"
    """float32 [2, length] in -1..1."""
    rate: int


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot >= 0 else ""
