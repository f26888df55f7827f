"""Finding what a path in a config or metadata file means on this machine."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ...errors import KilnError
from ...paths import Roots, clean_path
from ..limits import MAX_DEPTH
from ..notes import Notes

_DRIVE = re.compile(r"[A-Za-z]:")
_ANCESTORS = 2


class Place(NamedTuple):
    path: Path
    guessed: bool


class Locator:
    """Resolves the paths written in `document`, relative ones first against `bases`. Results lie within the roots."""

    def __init__(self, document: Path, bases: Sequence[Path], roots: Roots, notes: Notes) -> None:
        self._document = document
        self._bases = list(dict.fromkeys(bases))
        self._roots = roots
        self._notes = notes

    def clean(self, text: str) -> Path:
        try:
            return clean_path(text)
        except KilnError as error:
            raise KilnError(f"In {self._document}: {error}") from None

    def find(self, written: Path, exists: Callable[[Path], bool]) -> Path | None:
        """The first place that `exists`. A path that leads outside the roots, and nowhere else, is an error."""
        for place in self.places(written, exists):
            self.confirm(written, place)
            return place.path
        self.refuse_outside(written)
        return None

    def places(self, written: Path, exists: Callable[[Path], bool], *, holds_files: bool = False) -> Iterator[Place]:
        """Everything that `written` may mean, likeliest first. With `holds_files`, only the files' names must match."""
        candidates: Iterable[tuple[Path, bool]] = self._candidates(written)
        if holds_files and not written.parts:
            candidates = [(base, False) for base in self._bases]
        elif holds_files and _is_absolute(written):
            candidates = chain(candidates, ((base, True) for base in self._bases))
        for candidate, guessed in candidates:
            if self._roots.allows(candidate) and exists(resolved := self._roots.check(candidate)):
                yield Place(resolved, guessed)

    def confirm(self, written: Path, place: Place) -> None:
        if place.guessed:
            self._notes.warn(f"{written} in {self._document.name} was not found, so {place.path} is used.")

    def refuse_outside(self, written: Path) -> None:
        if not is_foreign(written):
            self._roots.check(self._bases[0] / written)

    def require(self, key: str, text: str, *, folder: bool) -> Path:
        found = self.find(self.clean(text), os.path.isdir if folder else os.path.isfile)
        if found is None:
            raise KilnError(
                f"{self._document} has {key} = {text!r}, but there is no such {'folder' if folder else 'file'} "
                f"(looked from {self._bases[0]}): correct the path."
            )
        return found

    def _candidates(self, written: Path) -> Iterator[tuple[Path, bool]]:
        """Each place to look, and whether it is a guess."""
        if not _is_absolute(written):
            yield from ((base / written, False) for base in self._bases)
            # The trainers count from the working directory, which is often a folder or two above the config.
            yield written, False
            yield from ((ancestor / written, True) for ancestor in self._document.parents[1 : 1 + _ANCESTORS])
            return
        if not is_foreign(written):
            if not self._roots.is_foreign_share(written) and os.path.lexists(written):
                self._roots.check(written)
            yield written, False
        parts = written.parts[1:][-MAX_DEPTH:]
        for start in range(len(parts)):
            for base in self._bases:
                yield base.joinpath(*parts[start:]), True
                if parts[start] == base.name:
                    yield base.joinpath(*parts[start + 1 :]), True


def is_foreign(path: Path) -> bool:
    """Whether this is a path with a drive letter, on a system that has none."""
    return not path.drive and bool(path.parts and _DRIVE.fullmatch(path.parts[0]))


def _is_absolute(path: Path) -> bool:
    return bool(path.anchor) or is_foreign(path)
