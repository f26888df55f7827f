"""Metadata files: JSON, JSONL or CSV lists of pictures and clips with their captions."""

import json
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from ...errors import KilnError
from ...media.limits import MAX_CLIP_FRAMES
from ...media.types import CLIP_SUFFIXES, PICTURE_SUFFIXES, suffix_of
from ...paths import MAX_PATH_LENGTH
from ...report import printable
from ..notes import Notes
from .config import suggestion
from .documents import parse_csv, parse_json
from .locate import Locator, Place
from .numbering import MISSING, UNNUMBERED, Numbering
from .scan import File, Listing, Scanner
from .subsets import SourceEntry

METADATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")

_PLAIN_PATH_FIELDS = ("image_path", "video_path", "file_name")
_PATH_FIELDS = (
    *_PLAIN_PATH_FIELDS,
    *("image_file_name", "video_file_name", "image", "video", "image_file", "video_file"),
    *("filename", "file_path", "filepath", "media_path", "file", "path"),
)
_CAPTION_FIELDS = ("caption", "text", "prompt", "captions")
_FIELDS = (*_PATH_FIELDS, *_CAPTION_FIELDS, "tags")
# Sizes are read from the files themselves.
_REDUNDANT_FIELDS = ("image_size", "train_resolution")
_REFERENCE_FIELD = re.compile("control_path(?:_([0-9]{1,9}))?")
CAPTION_ADVICE = "call the field caption, text, prompt or tags"


class Caption(NamedTuple):
    text: str | None
    """None if there is neither caption nor tags."""
    tags: str = ""
    alternatives: bool = False
    """Each line of `text` is a caption."""

    def joined(self, separator: str, wildcards: bool) -> str | None:
        """Tags follow the caption, or each of its lines where only one line is chosen."""
        if not (self.text and self.tags):
            return self.tags or self.text
        if not (wildcards or self.alternatives):
            return f"{self.text}{separator} {self.tags}"
        tags = self.tags.replace("\n", f"{separator} ")
        return "\n".join(f"{line}{separator} {tags}" for line in self.text.split("\n") if line.strip())


class Row(NamedTuple):
    path: str
    caption: Caption
    video: bool = False
    references: tuple[tuple[str, str], ...] = ()
    """Each one's field and path, which is empty where it is left out."""


def parse_metadata(text: str, path: Path, notes: Notes) -> Any:
    """The file's JSON value, or the list of its lines' values if each line holds one, as in CSV."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return parse_csv(text, path, lambda name: _field(name) in _PATH_FIELDS)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    by_lines = first.startswith("{") and first.endswith("}") and (len(lines) > 1 or path.suffix.lower() == ".jsonl")
    if by_lines:
        return [parse_json(line, path, notes, number) for number, line in lines]
    return parse_json(text, path, notes)


def listed_entries(
    document: Any, path: Path, bases: list[Path], settings: Mapping[str, Any], scanner: Scanner, notes: Notes
) -> list[SourceEntry]:
    """The entries of a metadata file, whose relative paths count from `bases`."""
    finder = RowFinder(Locator(path, bases, scanner.roots, notes), scanner, notes)
    separator, wildcards = settings.get("caption_separator") or ",", settings.get("enable_wildcard", False)
    return [
        entry._replace(alternatives=row.caption.alternatives, references=finder.references(row))
        for row in _rows(document, path, notes)
        if (entry := finder.entry(row, row.caption.joined(separator, wildcards)))
    ]


def json_caption(text: str) -> tuple[Caption, list[str]]:
    """The caption in a JSON file beside a picture, and the other fields that may hold words.

    Scrapers leave such files too, so one that holds no caption is no error.
    """
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Caption(None), []
    fields = _normalised(value) if isinstance(value, dict) else {"caption": value}
    texts = {name: value for name, value in fields.items() if isinstance(value, str) or _is_texts(value)}
    used = {_first(texts, _CAPTION_FIELDS), "tags"} & texts.keys()
    worded = [name for name, value in fields.items() if value and isinstance(value, str | list | dict)]
    unused = [name[:64] for name in worded if name not in used and name not in (*_PATH_FIELDS, *_REDUNDANT_FIELDS)]
    return _caption(texts, ""), unused


def holds_caption(fields: dict[str, Any]) -> bool:
    return any(isinstance(fields.get(name), str | list) for name in (*_CAPTION_FIELDS, "tags"))


def as_lines(captions: Sequence[str]) -> str:
    return "\n".join(_tidy(caption).replace("\n", " ") for caption in captions)


def _rows(document: Any, path: Path, notes: Notes) -> list[Row]:
    """Rows from `[{image_path, caption}]`, `{name: {caption, tags}}` or `{name: caption}`."""
    if isinstance(document, dict):
        # In the last form, a picture may be named image.png.
        path_fields = _PATH_FIELDS if holds_caption(document) else _PLAIN_PATH_FIELDS
        if any(name in document for name in path_fields):
            document = [document]
    if isinstance(document, dict):
        document = [
            {"image_path": name, **(fields if isinstance(fields, dict) else {"caption": fields})}
            for name, fields in document.items()
        ]
    if not isinstance(document, list):
        raise KilnError(f"{path} holds no table or list: give a dataset config or a metadata file.")
    rows = []
    references = []
    ignored: dict[str, None] = {}
    for number, written in enumerate(document, 1):
        where = f"Entry {number} of {path}"
        if not isinstance(written, dict):
            raise KilnError(f"{where} is not a table: give it a file_name and a caption.")
        fields = _normalised(written)
        key = _first(fields, _PATH_FIELDS)
        media = fields.get(key)
        if not isinstance(media, str) or not media.strip() or len(media) > MAX_PATH_LENGTH:
            raise KilnError(f"{where} names no file: give it a file_name, an image_path or a video_path.")
        rows.append(Row(media, _caption(fields, where), "video_path" in fields or key.startswith("video")))
        controls = _reference_fields(fields)
        references.append(_numbered_paths(fields, controls))
        used = (key, _first(fields, _CAPTION_FIELDS), "tags", *_REDUNDANT_FIELDS, *controls)
        ignored |= dict.fromkeys(name[:64] for name, value in fields.items() if name not in used and value is not None)

    for index, name in enumerate(ignored):
        meant = suggestion(name, _FIELDS) if index < len(_FIELDS) and name not in _FIELDS else None
        notes.name(f"Ignored field in {path.name}", f"{name} (did you mean {meant}?)" if meant else name)
    if rows and all(row.caption.text is None for row in rows):
        others = ", ".join(map(repr, list(ignored)[:8])) or "the files' names"
        notes.unread(f"Table with no caption, only {others}", CAPTION_ADVICE, path)
    elif rows and not any(row.caption.text or row.caption.tags for row in rows):
        notes.unread("Table whose captions are all blank", "fill them in", path)
    return _with_references(rows, references) if any(references) else rows


def _reference_fields(fields: dict[str, Any]) -> dict[str, re.Match[str]]:
    """One that holds anything but paths is left out, to be named as ignored."""
    return {
        name: match
        for name, value in fields.items()
        if (match := _REFERENCE_FIELD.fullmatch(_field(name)))
        and all(isinstance(path, str | None) for path in (value if isinstance(value, list) else [value]))
    }


def _numbered_paths(fields: dict[str, Any], controls: Mapping[str, re.Match[str]]) -> dict[int, str]:
    """A list stands for numbered fields."""
    numbered: dict[int, Any] = {}
    for name, match in controls.items():
        value = fields[name]
        numbered |= dict(enumerate(value)) if isinstance(value, list) else {int(match[1] or UNNUMBERED): value}
    return {number: printable(path) for number, path in numbered.items() if isinstance(path, str) and path.strip()}


def _with_references(rows: list[Row], references: list[dict[int, str]]) -> list[Row]:
    numbering = Numbering(references)
    paired = []
    for row, paths in zip(rows, references, strict=True):
        if (lacking := numbering.lacking(paths)) is not None:
            paths = paths | {lacking: ""}
        named = (("control_path" + (f"_{n}" if n != UNNUMBERED else ""), path) for n, path in sorted(paths.items()))
        paired.append(row._replace(references=tuple(named)))
    return paired


def _field(name: str) -> str:
    """Spreadsheets have headers such as `File Name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _normalised(fields: dict[str, Any]) -> dict[str, Any]:
    """With our fields under their usual spelling, unless that is taken."""
    normalised = dict(fields)
    for name in fields:
        if name not in _FIELDS and (usual := _field(name)) in _FIELDS and usual not in normalised:
            normalised[usual] = normalised.pop(name)
    return normalised


def _first(fields: dict[str, Any], names: Sequence[str]) -> str:
    return next((name for name in names if fields.get(name) is not None), names[0])


def _caption(fields: dict[str, Any], where: str) -> Caption:
    text, tags = fields.get(_first(fields, _CAPTION_FIELDS)), fields.get("tags")
    if alternatives := _is_texts(text):
        text = as_lines(text or [])
    if _is_texts(tags):
        tags = ", ".join(tags or [])
    for value in (text, tags):
        if not isinstance(value, str | None):
            raise KilnError(f"{where} has {reprlib.repr(value)} as its caption or tags: make that text in quotes.")
    return Caption(_tidy(text or "") if text is not None or tags else None, _tidy(tags or ""), alternatives)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, str) for part in value)


def _tidy(text: str) -> str:
    return printable(text).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip()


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
        for place in self._places_of(folder):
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

    def references(self, row: Row) -> tuple[File, ...]:
        """What is wrong with one is its `problem`, as that matters only to a model that takes references."""
        files = []
        for field, path in row.references:
            try:
                files.append(self._reference(self._locator.clean(path)) if path else File(field, "", problem=MISSING))
            except KilnError as error:
                files.append(File(field, "", problem=str(error).rstrip(".")))
        return tuple(files)

    def _reference(self, written: Path) -> File:
        for place in self._places_of(written.parent):
            listing = self._scanner.listing(place.path)
            if found := listing.find(written.name + suffix for suffix in ("", *PICTURE_SUFFIXES)):
                self._locator.confirm(written.parent, place)
                return self._scanner.file(listing, found)
        self._locator.refuse_outside(written)
        return File(str(written), "", problem=MISSING)

    def _places_of(self, folder: Path) -> list[Place]:
        if folder not in self._places:
            self._places[folder] = list(self._locator.places(folder, os.path.isdir, holds_files=True))
        return self._places[folder]

    def _frame_folder(self, listing: Listing, caption: str | None) -> SourceEntry | None:
        names = natsorted(name for name in listing.media if suffix_of(name) in PICTURE_SUFFIXES)
        if not 0 < len(names) <= MAX_CLIP_FRAMES:
            self._notes.skip(
                listing.folder, f"bad frame: a folder of frames must hold 1 to {MAX_CLIP_FRAMES:,} pictures"
            )
            return None
        frames = tuple(self._scanner.file(listing, name) for name in names)
        return SourceEntry(File(str(listing.folder), ""), caption=caption, frames=frames)
