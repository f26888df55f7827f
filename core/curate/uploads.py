"""Taking files into a dataset folder. A name from outside is never trusted, and a file is replaced only if asked."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from ..data.limits import MAX_CAPTION_BYTES, MAX_DEPTH, MAX_METADATA_BYTES
from ..data.sources.metadata import METADATA_SUFFIXES
from ..data.sources.scan import LEFT_OUT_SUFFIX, is_litter, stem_of
from ..errors import KilnError
from ..files import change, partial_beside, unwritable
from ..media.limits import MAX_CLIP_BYTES, MAX_PICTURE_BYTES
from ..media.types import CLIP_SUFFIXES, PICTURE_SUFFIXES, suffix_of
from ..paths import Roots, portable_name
from .inventory import TEXT_SUFFIXES
from .keeping import changing, put_away

MAX_BYTES = {
    **dict.fromkeys(PICTURE_SUFFIXES, MAX_PICTURE_BYTES),
    **dict.fromkeys(CLIP_SUFFIXES, MAX_CLIP_BYTES),
    **dict.fromkeys(TEXT_SUFFIXES, MAX_CAPTION_BYTES),
    **dict.fromkeys(METADATA_SUFFIXES, MAX_METADATA_BYTES),
}
"""Of the only kinds of file that are taken."""

KEPT_FREE = 256 * 1024**2
"""Of the disk, so that an upload does not stop a run from saving."""

_ABSOLUTE = re.compile(r"([a-z]:)?[/\\]", re.IGNORECASE)


@dataclass
class Receipt:
    """Names, as they were sent."""

    added: list[str] = field(default_factory=list)
    same: list[str] = field(default_factory=list)
    """Already there, with the same bytes."""
    clashes: list[str] = field(default_factory=list)
    """Already there, with other bytes, and left alone."""
    not_taken: dict[str, str] = field(default_factory=dict)
    """With the reason."""


class Staged:
    """A file on its way in. It counts its bytes, whatever was declared."""

    def __init__(self, path: Path, file: IO[bytes], name: str, limit: int) -> None:
        self.path, self._file, self._name, self._limit = path, file, name, limit
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += len(data)
        check_size(self._name, self._size, self._limit)
        require_room(self.path.parent, len(data), self._name)
        self._file.write(data)

    def close(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()


class Inbox:
    def __init__(self, folder: Path, roots: Roots) -> None:
        self.folder, self._roots = roots.check(folder), roots
        if not self.folder.is_dir():
            raise KilnError(f"{self.folder} is not a folder: choose or make one to put the files in.")

    def place(self, name: str) -> Path:
        """Where `name`, which may have folders, goes."""
        parts = parts_of(name)
        path = self.folder.joinpath(*(portable_name(part, "file name", self.folder) for part in parts))
        self._roots.check(path)
        return path

    def plan(self, names: Iterable[str], receipt: Receipt) -> dict[str, Path]:
        """The place of each file that would be taken."""
        places: dict[str, Path] = {}
        taken: set[str] = set()
        for name in names:
            try:
                if is_litter(parts_of(name)):
                    raise KilnError("hidden, or the system's own")
                if suffix_of(name) not in MAX_BYTES:
                    raise KilnError("not a picture, clip or caption")
                if (key := str(path := self.place(name)).casefold()) in taken:
                    raise KilnError("another file has this name, but for its case")
            except KilnError as error:
                receipt.not_taken[name] = str(error)
            else:
                places[name] = path
                taken.add(key)
        return places

    @contextmanager
    def staging(self, name: str, limit: int) -> Iterator[Staged]:
        try:
            with partial_beside(self.folder / "upload") as partial, partial.open("wb") as file:
                yield Staged(partial, file, name, limit)
        except ConnectionError:
            raise
        except OSError as error:
            raise unwritable(self.folder / PurePosixPath(name).name[:200], error) from error

    def admit(self, staged: Staged, name: str, overwrite: bool, receipt: Receipt) -> None:
        staged.close()
        with changing:
            path = self.place(name)
            present = occupant(path)
            if present and present.is_file() and filecmp.cmp(present, staged.path, shallow=False):
                return receipt.same.append(name)
            if present and not overwrite:
                return receipt.clashes.append(name)
            if present and present.is_dir():
                raise KilnError(f"{present} is a folder, so no file can take its name: rename one of them.")
            change(path, lambda: path.parent.mkdir(parents=True, exist_ok=True))
            if present:
                put_away(present, self._roots)
            change(path, lambda: staged.path.rename(path))
        return receipt.added.append(name)


def parts_of(name: str) -> list[str]:
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    if _ABSOLUTE.match(name) or any(part.strip() == ".." for part in parts) or not 0 < len(parts) <= MAX_DEPTH:
        raise KilnError(f"{name[:200]!r} leads out of the dataset's folder, or too deep: give a name within it.")
    return parts


def occupant(path: Path) -> Path | None:
    return next(filter(os.path.lexists, (path, path.with_name(path.name + LEFT_OUT_SUFFIX))), None)


def with_companions(clashes: Iterable[str], names: Iterable[str]) -> set[str]:
    """If a picture stays as it is, the caption that came with its namesake must not be put beside it."""
    stems = {stem_of(name).casefold() for name in clashes if suffix_of(name) not in TEXT_SUFFIXES}
    bases = {name: re.sub(r"-masklabel[0-9]*$", "", stem_of(name).casefold()) for name in names}
    return {*clashes, *(name for name, base in bases.items() if base in stems or stem_of(base) in stems)}


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise KilnError(f"{name[:200]} is over {limit:,} bytes, the limit for its kind: make it smaller.")


def require_room(folder: Path, size: int, name: str) -> None:
    if (free := shutil.disk_usage(folder).free) < size + KEPT_FREE:
        raise KilnError(
            f"The disk of {folder} has {free // 1024**2:,} MiB free, too little for {name[:200]}: make room."
        )
