"""Finding the folders that hold pictures and clips."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import KilnError
from ..limits import MAX_DEPTH
from ..notes import OURS, Notes
from .companions import folder_entries
from .outputs import EXPORT_MARKER, own_names
from .scan import Listing, Scanner, fold, stem_of
from .subsets import SourceEntry
from .tables import CaptionTables

_GUIDES = re.compile(r"(mask|control|conditioning)s?([-_ ](images|imgs?|data|dir))?", re.IGNORECASE)


@dataclass(eq=False)
class Folder:
    path: Path
    """As it was reached. Its listing has the real one."""
    listing: Listing
    parent: "Folder | None"
    tables: CaptionTables
    entries: list[SourceEntry]
    children: "dict[str, Folder]" = field(default_factory=dict)


def read_folders(
    source: Path, scanner: Scanner, notes: Notes, *, caption_suffix: str | None = None, nested: bool = True
) -> list[Folder]:
    """`source` and the folders under it, each before those that it holds."""
    folders: list[Folder] = []
    visited: set[Path] = set()

    def visit(path: Path, parent: Folder | None, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise KilnError(f"{path} lies over {MAX_DEPTH} folders deep: choose a folder nearer to the pictures.")
        real = scanner.roots.check(path)
        if real in visited or (depth and source.is_relative_to(real)):
            notes.name("Folder reached a second time through a link, and read once", path)
            return
        visited.add(real)
        try:
            listing = scanner.listing(real)
        except KilnError as error:
            if not (depth and isinstance(error.__cause__, OSError)):
                raise
            notes.skip(path, "unreadable: the folder cannot be listed")
            return
        if depth and EXPORT_MARKER in listing.files:
            notes.skip(path, f"{OURS}: an export of a dataset")
            return
        if depth and path.name == "_controls":
            notes.skip(path, "control pictures: ai-toolkit makes these, and does not train on them")
            return
        ours = own_names(listing, parent.listing if parent else None, notes)
        tables = CaptionTables(listing, ours, parent.tables if parent else None, scanner, notes)
        entries = tables.caption(folder_entries(listing, ours, caption_suffix, scanner, notes))
        folders.append(folder := Folder(path, listing, parent, tables, entries))
        if parent:
            parent.children[path.name] = folder
        for name in listing.folders:
            if nested and name not in ours:
                visit(real / name, folder, depth + 1)

    visit(source, None, 0)
    for folder in folders:
        folder.tables.name_unread()
    return folders


def drop_guides(folders: list[Folder], notes: Notes) -> None:
    """A folder such as `masks`, without captions, whose pictures are all named after others."""
    suspects = [folder for folder in folders[1:] if _GUIDES.fullmatch(folder.path.name)]
    stems = Counter(_stem(entry) for folder in folders for entry in folder.entries) if suspects else Counter()
    for folder in suspects:
        own = Counter(map(_stem, folder.entries))
        if all(not entry.captioned and stems[_stem(entry)] > own[_stem(entry)] for entry in folder.entries):
            for entry in folder.entries:
                notes.skip(
                    entry.media.path,
                    "looks like a mask: name its folder in a config to use it, or caption it to train on it",
                )
            folder.entries = []


def _stem(entry: SourceEntry) -> str:
    return fold(stem_of(os.path.basename(entry.media.path)))
