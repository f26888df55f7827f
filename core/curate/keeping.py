"""Nothing is deleted: a file that is replaced goes to a hidden folder beside it, which no trainer reads."""

import shutil
import threading
from pathlib import Path

from ..files import change, replacing, unused_name
from ..media.types import MEDIA_SUFFIXES, suffix_of
from ..paths import Roots

PREVIOUS = ".previous"

changing = threading.RLock()
"""Held from looking at a dataset's file until it is changed. Two tabs and a node may be at the same one."""


def keep_copy(file: Path, roots: Roots) -> None:
    """For a caption, which must never be missing while a node reads its folder."""
    with replacing(_spare_name(file, roots)) as partial:
        shutil.copyfile(file, partial)


def put_away(file: Path, roots: Roots) -> Path:
    spare = _spare_name(file, roots)
    change(spare, lambda: spare.parent.mkdir(exist_ok=True))
    change(file, lambda: file.rename(spare))
    return spare


def _spare_name(file: Path, roots: Roots) -> Path:
    """Some trainers search hidden folders too, so a picture loses its extension."""
    ending = ".bak" if suffix_of(file.name) in MEDIA_SUFFIXES else ""
    return unused_name(roots.check(file.parent / PREVIOUS), file.stem, file.suffix + ending)
