"""Captions from a metadata file that lies among the pictures, as in Hugging Face's image folders."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from ...errors import KilnError
from ...media.types import suffix_of
from ..limits import MAX_METADATA_BYTES
from ..notes import Notes
from .documents import read_document
from .metadata import METADATA_SUFFIXES, as_lines, listed_entries, parse_metadata
from .scan import Listing, Scanner, fold, stem_of
from .subsets import SourceEntry

_USUAL_NAME = re.compile(r"(metadata|captions?|meta_(cap|clean|lat))\.(jsonl?|csv|tsv)", re.IGNORECASE)


class CaptionTables:
    """The files in one folder that may hold many captions. One is read, and only once a picture needs it."""

    def __init__(
        self, listing: Listing, hidden: Collection[str], above: "CaptionTables | None", scanner: Scanner, notes: Notes
    ) -> None:
        self._folder = listing.folder
        self._chain: list[CaptionTables] = [self, *(above._chain if above else ())]
        self._scanner = scanner
        self._notes = notes
        self._needed = False
        names = [name for name in listing.files if suffix_of(name) in (*METADATA_SUFFIXES, ".parquet")]
        media = {fold(base) for name in listing.media for base in (name, stem_of(name))} if names else set()
        names = [name for name in names if name not in hidden and name[0] != "." and fold(stem_of(name)) not in media]
        usual = sorted(filter(_USUAL_NAME.fullmatch, names), key=lambda name: not name.lower().startswith("metadata."))
        self._table = listing.folder / usual[0] if usual else None
        self._others = [name for name in names if name not in usual[:1]]

    def caption(self, entries: list[SourceEntry]) -> list[SourceEntry]:
        """A picture's own text file wins, then the nearest table."""
        if all(map(_has_text_file, entries)):
            return entries
        for tables in self._chain:
            tables._needed = True
        return [captioned for entry in entries for captioned in self._paired(entry)]

    def listed_only(self, entries: list[SourceEntry]) -> list[SourceEntry]:
        """A table says what belongs to its dataset. The rest may be conditioning pictures, or rejects."""
        if all(entry.captioned for entry in entries):
            return entries
        table = next((tables._table for tables in self._chain if tables._rows), None)
        if not table:
            return entries
        listed = []
        for entry in entries:
            if entry.captioned or any(entry.media.path in tables._rows for tables in self._chain):
                listed.append(entry)
            else:
                self._notes.skip(entry.media.path, f"not listed: it has no row in {table.name}, and no caption file")
        return listed

    def name_unread(self) -> None:
        if self._table and not self._needed:
            self._notes.name("Not read, as every picture under it has a caption file", self._table)
        for name in self._others if self._needed else ():
            remedy = "save it as metadata.jsonl" if suffix_of(name) == ".parquet" else "give it as the source"
            self._notes.unread("File that may hold captions or settings, and is not read", remedy, self._folder / name)

    def _paired(self, entry: SourceEntry) -> list[SourceEntry]:
        """A file's rows with other references are other pairs."""
        rows = next(filter(None, (tables._rows.get(entry.media.path) for tables in self._chain)), [entry])
        pairs = dict.fromkeys(row.references for row in rows)
        return [self._captioned(entry._replace(references=references)) for references in pairs]

    def _captioned(self, entry: SourceEntry) -> SourceEntry:
        for tables in self._chain:
            own = tables._rows.get(entry.media.path, ())
            if not (rows := [row for row in own if row.captioned and row.references in (entry.references, ())]):
                continue
            if _has_text_file(entry):
                name = Path(str(tables._table)).name
                self._notes.name(f"Caption file used instead of the row in {name}", entry.media.path)
                return entry
            if len(rows) == 1:
                return entry._replace(caption_file=None, caption=rows[0].caption, alternatives=rows[0].alternatives)
            lines = (row.caption if row.alternatives else as_lines([row.caption or ""]) for row in rows)
            return entry._replace(caption_file=None, caption="\n".join(filter(None, lines)), alternatives=True)
        return entry

    @cached_property
    def _rows(self) -> dict[str, list[SourceEntry]]:
        """By the path of their file. Empty unless some have captions, as scrapers use these names too."""
        if not self._table:
            return {}
        rows = defaultdict(list)
        trial = self._notes.trial()
        try:
            text = read_document(self._table, MAX_METADATA_BYTES, self._scanner, trial)
            document = parse_metadata(text, self._table, trial)
            entries = listed_entries(document, self._table, [self._folder], {}, self._scanner, trial)
        except KilnError as error:
            cause, _, remedy = str(error).rstrip(".").rpartition(": ")
            self._notes.unread(cause, remedy, self._table)
            return {}
        if not any(entry.captioned for entry in entries):
            problem, remedy, _ = trial.lead or ("Table that names no file here", "correct its paths", "")
            self._notes.unread(problem, remedy, self._table)
            return {}
        self._notes.keep(trial)
        self._notes.name("Captions are read from", self._table)
        for entry in entries:
            rows[entry.media.path].append(entry)
        return dict(rows)


def _has_text_file(entry: SourceEntry) -> bool:
    return entry.caption_file is not None and suffix_of(entry.caption_file.path) != ".json"
