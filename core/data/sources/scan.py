"""Looking at folders and files without opening them, always through the roots."""

import os
import stat
import time
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...errors import KilnError
from ...media.types import MEDIA_SUFFIXES, suffix_of
from ...paths import Roots
from ...progress import Progress, silent
from ..notes import LEFT_OUT

LEFT_OUT_SUFFIX = ".left-out"
"""Added to a picture's or clip's name, it hides the file from every trainer."""

_LITTER_PREFIXES = ("._", ".trashed-", ".pending-", "~$")
_LITTER_FOLDERS = ("__macosx", "@eadir", "$recycle.bin", "#recycle", "system volume information", "__pycache__")
_SECOND = 1_000_000_000


class File(NamedTuple):
    path: str
    stamp: str
    """Changes whenever the content may have."""
    changed_ns: int = 0
    problem: str = ""

    @property
    def left_out(self) -> bool:
        return self.problem.startswith(LEFT_OUT)


class Listing:
    """The names in one folder, sorted and without system litter.

    A file that is left out is listed under its former name, so that its caption, mask and references stay its own.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, os.DirEntry[str]] = {}
        self.folders: list[str] = []
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not _is_folder(entry):
                    if not entry.name.startswith(_LITTER_PREFIXES):
                        self.files[self._former_name(entry.name)] = entry
                elif not _is_litter_folder(entry.name):
                    self.folders.append(entry.name)

    @cached_property
    def media(self) -> list[str]:
        return [name for name in self.files if suffix_of(name) in MEDIA_SUFFIXES]

    def find(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is here. As on Windows and macOS, case and accent encoding may differ."""
        for name in names:
            found = name if name in self.files else self._folded.get(fold(name))
            if found:
                return found
        return None

    def _former_name(self, name: str) -> str:
        former = name.removesuffix(LEFT_OUT_SUFFIX)
        return former if former not in self.files and suffix_of(former) in MEDIA_SUFFIXES else name

    @cached_property
    def _folded(self) -> dict[str, str]:
        return {fold(name): name for name in self.files}


class Scanner:
    """Hands out listings and files. `seen` holds the stamp of every file that it handed out."""

    def __init__(self, roots: Roots, progress: Progress = silent) -> None:
        self.roots = roots
        self.seen: dict[str, str] = {}
        self._progress = progress
        self._listings: dict[Path, Listing] = {}

    def listing(self, folder: Path) -> Listing:
        if folder not in self._listings:
            self._progress("Listing folders", len(self._listings), len(self._listings) + 1)
            try:
                self._listings[folder] = Listing(self.roots.check(folder))
            except OSError as error:
                raise KilnError(
                    f"Cannot read the folder {folder} ({error.strerror}): check its path and permissions."
                ) from error
        return self._listings[folder]

    def file(self, listing: Listing, name: str) -> File:
        entry = listing.files[name]
        if entry.is_symlink():
            self.roots.check(Path(entry.path))
        file = self._look(entry.path)
        if entry.name == name:
            return file
        reason = f"{LEFT_OUT}: take it back in the dataset view, or take {LEFT_OUT_SUFFIX} off its name"
        return file._replace(path=entry.path.removesuffix(LEFT_OUT_SUFFIX), problem=reason)

    def file_at(self, path: Path) -> File:
        return self._look(str(self.roots.check(path)))

    def _look(self, path: str) -> File:
        # A directory entry's own stat lacks the inode on Windows, and lags behind a file that is open.
        try:
            status = os.stat(path)
        except OSError as error:
            file = File(path, "", problem=f"unreadable: {error.strerror}")
        else:
            problem = "" if stat.S_ISREG(status.st_mode) else "unreadable: not an ordinary file"
            changed = status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns
            file = File(path, stamp_of(status), changed, problem)
        self.seen[path] = file.stamp
        return file


def is_litter(parts: Sequence[str]) -> bool:
    """Of a path within a dataset. Hidden files count too."""
    *folders, name = parts
    return name.startswith((".", *_LITTER_PREFIXES)) or any(map(_is_litter_folder, folders))


def _is_litter_folder(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER_FOLDERS


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def wait_for_clock(files: Iterable[File]) -> None:
    """Let the file system's clock tick past the newest change, so that any edit after this gets a new stamp."""
    now = time.time_ns()
    wait = 0
    for file in files:
        tick = _SECOND // 50 if file.changed_ns % _SECOND else 2 * _SECOND
        if file.changed_ns <= now:
            wait = max(wait, file.changed_ns + tick - now)
    time.sleep(wait / _SECOND)


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False
