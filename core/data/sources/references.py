"""Pairing targets with the pictures of their names in folders of references."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path
from typing import NamedTuple

from ...errors import KilnError
from ...paths import Roots, clean_path
from ..limits import MAX_REFERENCES
from ..notes import UNUSED_REFERENCE, Notes, base_folder
from .locate import Locator
from .numbering import MISSING, UNNUMBERED, Numbering, target_and_number
from .scan import File, Listing, Scanner, fold, stem_of
from .subsets import SourceEntry, Subset

NOT_USED = "The model takes no references, so these are not used and the targets are trained on alone"
_TAKEN_FOR_SOMETHING_ELSE = (UNUSED_REFERENCE, "looks like a mask", "not listed")


class Pairing(NamedTuple):
    wanted: bool = False
    """Whether the model takes references."""
    folders: tuple[Path, ...] = ()
    """Those that the user named."""

    @property
    def unused(self) -> str:
        """The reason for a reference that is left over."""
        return f"{UNUSED_REFERENCE}: {'no target goes with it' if self.wanted else 'the model takes none'}"


def named_folders(text: str, source: Path, roots: Roots) -> tuple[Path, ...]:
    """The folders in the option `reference_folders`. Commas part them too, unless a folder's name has one."""
    base = base_folder(source)

    def find(part: str) -> Path | None:
        written = clean_path(part)
        places = (start / written for start in (base, base.parent, Path(), *(roots.folders or ())))
        return next(filter(os.path.isdir, map(roots.check, filter(roots.allows, places))), None)

    if len(re.findall("[;,\n]", text)) >= MAX_REFERENCES:
        raise KilnError(f"reference_folders for {source} names over {MAX_REFERENCES} folders: name fewer.")
    folders = []
    for part in filter(str.strip, re.split("[;\n]", text)):
        for name in [part] if find(part) else filter(str.strip, part.split(",")):
            if not (folder := find(name)):
                roots.check(base / clean_path(name))
                raise KilnError(
                    f"reference_folders names {name.strip()[:200]!r}, but there is no such folder in or beside "
                    f"{base}: correct the path."
                )
            folders.append(folder)
    return tuple(folders)


def with_references(
    subsets: Sequence[Subset], source: Path, pairing: Pairing, scanner: Scanner, notes: Notes
) -> list[Subset]:
    """A row's own references come first, then a config's folders, then the user's, then those with a usual name."""
    return _Pairer(source, pairing, scanner, notes).pair(subsets)


class _ReferenceFolder:
    def __init__(self, listing: Listing, targets: Iterable[str]) -> None:
        self._listing = listing
        stems = {fold(stem_of(name)) for name in targets}
        self._names: dict[str, dict[int, list[str]]] = defaultdict(dict)
        for name in listing.media:
            if found := target_and_number(name, stems):
                self._names[found[0]].setdefault(found[1], []).append(name)
        self._numbering = Numbering(self._names.values())
        self._most = max(map(len, self._names.values()), default=1)

    def files(self, target: str, last: bool, scanner: Scanner) -> list[File]:
        """Only the last folder may give a target fewer than it gives others, as nothing can move up then."""
        numbered = self._names.get(fold(stem_of(target)), {})
        chosen = [target if target in names else names[0] for _, names in sorted(numbered.items())]
        files = [scanner.file(self._listing, name) for name in chosen]
        if (lacking := self._numbering.lacking(numbered, 1 if last else self._most)) is not None:
            name = stem_of(target) + ("" if lacking == UNNUMBERED else f"_{lacking}")
            files.append(File(str(self._listing.folder / f"{name}.*"), "", problem=MISSING))
        return files


class _Pairer:
    def __init__(self, source: Path, pairing: Pairing, scanner: Scanner, notes: Notes) -> None:
        self._source = source
        self._pairing = pairing
        self._scanner = scanner
        self._notes = notes
        self._locator = Locator(source, [source.parent], scanner.roots, notes)
        self._offered: set[str] = set()
        """The files that are known to be references."""
        self._by_name: set[str] = set()
        """The folders that are paired by name."""

    def pair(self, subsets: Sequence[Subset]) -> list[Subset]:
        subsets = self._without_listed(self._without(self._pairing.folders, subsets))
        top = _common_folder(subsets) if self._pairing.folders else None
        plans = []
        for subset in subsets:
            own = self._configured(subset)
            [subset] = self._without(own, [subset])
            homes = dict.fromkeys(map(_home, subset.entries))
            plans.append((subset, {home: own or self._folders(subset, home, top) for home in homes}))
        if not (self._offered or any(any(plan.values()) for _, plan in plans)):
            return [subset for subset, _ in plans]

        targets: dict[Path, set[str]] = defaultdict(set)
        for subset, plan in plans:
            for entry in subset.entries:
                for folder in () if entry.references else plan[_home(entry)]:
                    targets[folder].add(os.path.basename(entry.media.path))
        folders = {folder: self._open(folder, names) for folder, names in targets.items()}
        paired = [
            replace(subset, entries=[self._paired(entry, plan[_home(entry)], folders) for entry in subset.entries])
            for subset, plan in plans
        ]
        self._account_for([entry for subset in paired for entry in subset.entries])
        return paired

    def _configured(self, subset: Subset) -> tuple[Path, ...]:
        key = "control_directory" if subset.settings.get("control_directory") else "control_path"
        texts = subset.settings.get(key) or ()
        if texts and self._pairing.folders:
            self._notes.warn(f"The config's {key} is used instead of reference_folders: remove it to change that.")
        folders = []
        for text in [texts] if isinstance(texts, str) else texts:
            try:
                folders.append(self._scanner.listing(self._locator.require(key, text, folder=True)).folder)
            except KilnError:
                if self._pairing.wanted:
                    raise
                self._notes.name(NOT_USED, text[:200])
        return tuple(folders)

    def _folders(self, subset: Subset, home: str, top: Path | None) -> tuple[Path, ...]:
        """A named folder may repeat the tree in which the targets lie."""
        if not self._pairing.folders or subset.settings.get("is_reg"):
            return subset.reference_folders
        below = Path(home).relative_to(top) if top else Path()
        mirrored = {folder: self._scanner.roots.check(folder / below) for folder in self._pairing.folders}
        return tuple(mirrored[f] if os.path.isdir(mirrored[f]) else f for f in self._pairing.folders)

    def _without(self, folders: Sequence[Path], subsets: Sequence[Subset]) -> Sequence[Subset]:
        """What lies under a folder of references is no target, unless the targets' own folder lies there."""
        for folder in folders:
            homes = {_home(entry) for subset in subsets for entry in subset.entries}
            inside = {home for home in homes if Path(home).is_relative_to(folder)}
            inside = inside & {str(folder)} if inside == homes else inside
            if homes and inside == homes:
                if self._pairing.wanted:
                    raise KilnError(
                        f"{folder} holds the targets of {self._source}, so it cannot be their folder of references: "
                        "put the references in a folder of their own."
                    )
            elif inside:
                subsets = self._drop(subsets, partial(_lies_in, inside))
        return subsets

    def _without_listed(self, subsets: Sequence[Subset]) -> Sequence[Subset]:
        """A row's reference may be another row's target, and has a caption then."""
        listed = {file.path for subset in subsets for entry in subset.entries for file in entry.references}
        self._offered |= listed
        if not listed:
            return subsets
        return self._drop(
            subsets, lambda entry: entry.media.path in listed and not (entry.captioned or entry.references)
        )

    def _drop(self, subsets: Sequence[Subset], is_reference: Callable[[SourceEntry], bool]) -> list[Subset]:
        self._offered.update(entry.media.path for subset in subsets for entry in filter(is_reference, subset.entries))
        return [replace(subset, entries=list(filterfalse(is_reference, subset.entries))) for subset in subsets]

    def _open(self, folder: Path, targets: Iterable[str]) -> _ReferenceFolder:
        listing = self._scanner.listing(folder)
        self._offered.update(str(listing.folder / name) for name in listing.media)
        self._by_name.add(str(listing.folder))
        self._notes.name("References are read, in this order, from" if self._pairing.wanted else NOT_USED, folder)
        return _ReferenceFolder(listing, targets)

    def _paired(
        self, entry: SourceEntry, order: Sequence[Path], folders: Mapping[Path, _ReferenceFolder]
    ) -> SourceEntry:
        if not self._pairing.wanted:
            for file in entry.references:
                self._notes.name(NOT_USED, os.path.dirname(file.path) or file.path)
            return entry._replace(references=())
        if entry.references:
            return entry
        name = os.path.basename(entry.media.path)
        files = (
            folders[folder].files(name, place == len(order), self._scanner) for place, folder in enumerate(order, 1)
        )
        return entry._replace(references=tuple(chain.from_iterable(files)))

    def _account_for(self, entries: Sequence[SourceEntry]) -> None:
        served: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            for file in entry.references:
                served[file.path].add(entry.media.path)
        self._notes.forget(self._offered, _TAKEN_FOR_SOMETHING_ELSE)
        for path in self._offered - served.keys() - {entry.media.path for entry in entries}:
            if path in self._scanner.seen or os.path.dirname(path) in self._by_name:
                self._notes.skip(path, self._pairing.unused)
        for path, targets in served.items():
            if len(targets) > 1 and os.path.dirname(path) in self._by_name and path in self._scanner.seen:
                self._notes.name("Reference that goes with several targets of one name", path)


def _home(entry: SourceEntry) -> str:
    return os.path.dirname(entry.media.path)


def _lies_in(homes: set[str], entry: SourceEntry) -> bool:
    return _home(entry) in homes


def _common_folder(subsets: Sequence[Subset]) -> Path | None:
    """Of the targets. None if they lie on several drives."""
    homes = {_home(entry) for subset in subsets if not subset.settings.get("is_reg") for entry in subset.entries}
    return Path(os.path.commonpath(list(homes))) if len({Path(home).anchor for home in homes}) == 1 else None
