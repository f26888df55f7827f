"""Metadata files: JSON or JSONL lists of pictures and clips with their captions."""

import os
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import KilnError
from ...media.limits import MAX_CLIP_FRAMES
from ...media.types import CLIP_SUFFIXES, PICTURE_SUFFIXES, suffix_of
from ...paths import MAX_PATH_LENGTH
from ...report import printable
from ..notes import Notes
from .config import suggestion
from .documents import parse_json
from .locate import Locator, Place
from .scan import File, Listing, Scanner, natural_order
from .subsets import SourceEntry

_PATH_FIELDS = ("image_path", "video_path", "file_name")
_CAPTION_FIELDS = ("caption", "text")
_FIELDS = (*_PATH_FIELDS, *_CAPTION_FIELDS, "tags")
# Sizes are read from the files themselves.
_REDUNDANT_FIELDS = ("image_size", "train_resolution")


class Row(NamedTuple):
    path: str
    caption: str | None
    """None if the row has neither caption nor tags."""
    tags: str = ""
    video: bool = False


def parse_metadata(text: str, path: Path, notes: Notes) -> Any:
    """The file's JSON value, or the list of its lines' values if each line holds one."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    by_lines = first.startswith("{") and first.endswith("}") and (len(lines) > 1 or path.suffix.lower() == ".jsonl")
    if by_lines:
        return [parse_json(line, path, notes, number) for number, line in lines]
    return parse_json(text, path, notes)


def rows_of(document: Any, path: Path, notes: Notes) -> list[Row]:
    """Rows from `[{image_path, caption}]`, `{name: {caption, tags}}` or `{name: caption}`."""
    if isinstance(document, dict) and any(name in document for name in _PATH_FIELDS):
        document = [document]
    if isinstance(document, dict):
        document = [
            {"image_path": name, **(fields if isinstance(fields, dict) else {"caption": fields})}
            for name, fields in document.items()
        ]
    if not isinstance(document, list):
        raise KilnError(f"{path} holds no table or list: give a dataset config or a metadata file.")
    rows = [_row(fields, f"Entry {number} of {path}") for number, fields in enumerate(document, 1)]
    unknown = dict.fromkeys(name for fields in document for name in fields if name not in _FIELDS + _REDUNDANT_FIELDS)
    for index, name in enumerate(unknown):
        meant = suggestion(name, _FIELDS) if index < len(_FIELDS) else None
        notes.name(f"Ignored field in {path.name}", f"{name[:64]} (did you mean {meant}?)" if meant else name[:64])
    return rows


def _row(fields: Any, where: str) -> Row:
    if not isinstance(fields, dict):
        raise KilnError(f'{where} is not a table: write it as {{"image_path": "a.png", "caption": "..."}}.')
    media = next((fields[name] for name in _PATH_FIELDS if fields.get(name) is not None), None)
    if not isinstance(media, str) or not media.strip() or len(media) > MAX_PATH_LENGTH:
        raise KilnError(f"{where} names no file: give it an image_path or a video_path.")
    caption = next((fields[name] for name in _CAPTION_FIELDS if fields.get(name) is not None), None)
    tags = fields.get("tags")
    if isinstance(tags, list) and all(isinstance(tag, str) for tag in tags):
        tags = ", ".join(tags)
    for value in (caption, tags):
        if not isinstance(value, str | None):
            raise KilnError(f"{where} has {reprlib.repr(value)} as its caption or tags: make that text in quotes.")
    return Row(
        media, _tidy(caption or "") if caption is not None or tags else None, _tidy(tags or ""), "video_path" in fields
    )


def _tidy(text: str) -> str:
    return printable(text).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip()


def caption_of(row: Row, separator: str, wildcards: bool) -> str | None:
    """Tags follow the caption, and with wildcards each of its lines, since only one line is chosen."""
    if not (row.caption and row.tags):
        return row.tags or row.caption
    if not wildcards:
        return f"{row.caption}{separator} {row.tags}"
    tags = row.tags.replace("\n", f"{separator} ")
    return "\n".join(f"{line}{separator} {tags}" for line in row.caption.split("\n") if line.strip())


class RowFinder:
    """Finds the files that rows name. The places that a folder may mean are worked out once, not for each row."""

    def __init__(self, locator: Locator, scanner: Scanner, notes: Notes) -> None:
        self._locator = locator
        self._scanner = scanner
        self._notes = notes
        self._places: dict[Path, list[Place]] = {}

    def entry(self, row: Row, caption: str | None) -> SourceEntry | None:
        """None, and a skipped file, if the row's file is nowhere."""
        written = self._locator.clean(row.path)
        folder, name = written.parent, written.name
        if folder not in self._places:
            self._places[folder] = list(self._locator.places(folder, os.path.isdir, holds_files=True))
        for place in self._places[folder]:
            listing = self._scanner.listing(place.path)
            # sd-scripts' keys may lack the extension.
            found = listing.find(name + suffix for suffix in ("", *PICTURE_SUFFIXES, *CLIP_SUFFIXES))
            if found:
                self._locator.confirm(folder, place)
                return SourceEntry(self._scanner.file(listing, found), caption=caption)
            if row.video and name in listing.folders:
                self._locator.confirm(folder, place)
                return self._frame_folder(self._scanner.listing(place.path / name), caption)
        self._locator.refuse_outside(written)
        self._notes.skip(written, "not found: the metadata file names it, but it does not exist")
        return None

    def _frame_folder(self, listing: Listing, caption: str | None) -> SourceEntry | None:
        names = sorted((name for name in listing.media if suffix_of(name) in PICTURE_SUFFIXES), key=natural_order)
        if not 0 < len(names) <= MAX_CLIP_FRAMES:
            self._notes.skip(
                listing.folder, f"bad frame: a folder of frames must hold 1 to {MAX_CLIP_FRAMES:,} pictures"
            )
            return None
        frames = tuple(self._scanner.file(listing, name) for name in names)
        return SourceEntry(File(str(listing.folder), ""), caption=caption, frames=frames)
