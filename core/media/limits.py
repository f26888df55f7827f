"""Bounds on one file, far above real use, and the error for a file that cannot be used."""

MAX_PIXELS = 160_000_000
MAX_CLIP_FRAMES = 200_000


class Unusable(Exception):
    """A file cannot be trained on. The message is a category, a colon and the details."""
