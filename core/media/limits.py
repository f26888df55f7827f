"""Bounds on one file, far above real use, and the error for a file that cannot be used."""

MAX_PICTURE_BYTES = 1024**3
MAX_CLIP_BYTES = 16 * 1024**3
MAX_PIXELS = 160_000_000
MAX_CLIP_FRAMES = 200_000


class Unusable(Exception):
    """A file cannot be trained on. The message is a category, a colon and the details."""


def check_bytes(size: int, limit: int) -> int:
    if size > limit:
        raise Unusable(f"too large: {size:,} bytes, and the limit is {limit:,}")
    return size
