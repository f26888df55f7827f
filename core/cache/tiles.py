"""The smaller VAE tile that a dataset needed, kept beside its cache.

A tile is part of a latent's key, and a run resumes only on the same keys. So the choice must not follow whatever memory
happens to be free on the next day.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files import write_json
from ..settings.model import SMALLER_TILES

_FORMAT = 1


def tile_file(folder: Path, latent_keys: Iterable[str]) -> Path:
    """For the dataset whose latents have these keys with the tile that was asked for."""
    return folder / f"tile-{hashlib.sha256(''.join(sorted(set(latent_keys))).encode()).hexdigest()[:16]}.json"


def remember_tile(file: Path, tile: int) -> None:
    write_json(file, {"format": _FORMAT, "tile": tile})


def remembered_tile(file: Path) -> int | None:
    """A damaged file counts as none, and the next build chooses again."""
    try:
        tile = json.loads(file.read_bytes())["tile"] if file.is_file() else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return int(tile) if tile in SMALLER_TILES and tile else None


@contextmanager
def on_trial(file: Path) -> Iterator[None]:
    """If memory runs out for good, the tile was not the cause, and those tried in the block are forgotten."""
    before = remembered_tile(file)
    try:
        yield
    except (MemoryError, RuntimeError):
        if before:
            remember_tile(file, before)
        else:
            file.unlink(missing_ok=True)
        raise
