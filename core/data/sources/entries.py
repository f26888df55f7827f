"""From the path that a user gives to its subsets. Only configs and metadata files are opened."""

import os
from pathlib import Path
from typing import Any, Literal

from ...errors import KilnError
from ...media.types import PICTURE_SUFFIXES
from ..limits import MAX_CONFIG_BYTES, MAX_METADATA_BYTES
from ..notes import Notes
from .config import Section, resolve
from .documents import parse_toml, read_document
from .folders import folder_entries, walk
from .locate import Locator, is_foreign
from .metadata import RowFinder, caption_of, parse_metadata, rows_of
from .scan import Scanner, stem_of
from .schema import MUSUBI_SOURCES
from .subsets import SourceEntry, Subset

_DOCUMENT_SUFFIXES = (".toml", ".json", ".jsonl")


def discover(source: Path, scanner: Scanner, notes: Notes) -> list[Subset]:
    """`source` has been through the roots."""
    if os.path.isdir(source):
        return walk(source, scanner, notes)
    if not os.path.exists(source):
        raise KilnError(f"{source} does not exist: name a folder of pictures or clips, or a dataset config.")
    suffix = source.suffix.lower()
    if suffix not in _DOCUMENT_SUFFIXES:
        raise KilnError(f"{source} is not a folder or a .toml, .json or .jsonl file: name one of those.")

    reader = _SourceReader(source, scanner, notes)
    if suffix == ".toml":
        return reader.config(parse_toml(read_document(source, MAX_CONFIG_BYTES, scanner, notes), source))
    text = read_document(source, MAX_METADATA_BYTES, scanner, notes)
    document = parse_metadata(text, source, notes)
    if not _is_config(document):
        return [Subset(source.stem, reader.listed(document, source, [source.parent], {}))]
    if len(text) > MAX_CONFIG_BYTES:
        raise KilnError(f"{source} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config: shorten it.")
    return reader.config(document)


def _is_config(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    # A metadata file may describe pictures named general.png or datasets.png.
    sections = [document[name] for name in ("general", "datasets") if name in document]
    return any(isinstance(s, list) or (isinstance(s, dict) and not s.keys() & {"caption", "tags"}) for s in sections)


class _SourceReader:
    def __init__(self, source: Path, scanner: Scanner, notes: Notes) -> None:
        self._source = source
        self._scanner = scanner
        self._notes = notes
        self._locator = Locator(source, [source.parent], scanner.roots, notes)

    def config(self, document: dict[str, Any]) -> list[Subset]:
        subsets = []
        taken = set()
        for section in resolve(document, self._source, self._notes):
            key = next(key for key in (*MUSUBI_SOURCES, "metadata_file", "image_dir") if section.settings.get(key))
            origin = self._locator.require(key, section.settings[key], folder=not key.endswith("_file"))
            if (section.group, origin) in taken:
                self._notes.name("Named twice in one dataset, and used once, as in sd-scripts", origin)
            else:
                taken.add((section.group, origin))
                subsets.append(self._subset(section, key, origin))
        return subsets

    def listed(self, document: Any, path: Path, bases: list[Path], settings: dict[str, Any]) -> list[SourceEntry]:
        """The entries of a metadata file."""
        finder = RowFinder(Locator(path, bases, self._scanner.roots, self._notes), self._scanner, self._notes)
        separator, wildcards = settings.get("caption_separator") or ",", settings.get("enable_wildcard", False)
        entries = (
            finder.entry(row, caption_of(row, separator, wildcards)) for row in rows_of(document, path, self._notes)
        )
        return [entry for entry in entries if entry]

    def _subset(self, section: Section, key: str, origin: Path) -> Subset:
        settings = section.settings
        if key.endswith("_file"):
            bases = [origin.parent, self._source.parent]
            if settings.get("image_dir"):
                bases.insert(0, self._locator.require("image_dir", settings["image_dir"], folder=True))
            text = read_document(origin, MAX_METADATA_BYTES, self._scanner, self._notes)
            entries = self.listed(parse_metadata(text, origin, self._notes), origin, bases, settings)
            name = bases[0].name if settings.get("image_dir") else origin.stem
        else:
            listing = self._scanner.listing(origin)
            suffix = settings.get("caption_extension", ".caption" if section.dialect == "sd" else "")
            entries = folder_entries(listing, suffix, self._scanner, self._notes)
            name = origin.name
            if not entries and listing.folders:
                raise KilnError(
                    f"{origin}, the {key} in {self._source}, holds only folders, which a config does not search: "
                    "name each of them, or use the folder itself as the source."
                )
        if not entries:
            self._notes.name("No pictures or clips in", origin)
        if settings.get("conditioning_data_dir"):
            entries = self._with_masks(entries, settings)

        media: Literal["pictures", "clips", "both"] = "both"
        if section.dialect == "musubi":
            media = "clips" if key.startswith("video") else "pictures"
        return Subset(name, entries, settings, section.dialect, section.group, media, self._cache_directory(settings))

    def _with_masks(self, entries: list[SourceEntry], settings: dict[str, Any]) -> list[SourceEntry]:
        folder = self._locator.require("conditioning_data_dir", settings["conditioning_data_dir"], folder=True)
        listing = self._scanner.listing(folder)
        if settings.get("alpha_mask"):
            self._notes.warn("alpha_mask is ignored where conditioning_data_dir gives the masks.")
        masked = []
        for entry in entries:
            name = os.path.basename(entry.media.path)
            found = listing.find(
                [name, *(base + suffix for base in (stem_of(name), name) for suffix in PICTURE_SUFFIXES)]
            )
            if found:
                masked.append(entry._replace(mask=self._scanner.file(listing, found)))
            else:
                self._notes.skip(entry.media.path, f"no mask: {folder} has no picture of this name")
        return masked

    def _cache_directory(self, settings: dict[str, Any]) -> Path | None:
        """The folder need not exist: musubi-tuner may never have run."""
        if not settings.get("cache_directory"):
            return None
        written = self._locator.clean(settings["cache_directory"])
        for place in self._locator.places(written, os.path.isdir):
            self._locator.confirm(written, place)
            return place.path
        if is_foreign(written) or (written.anchor and not self._scanner.roots.allows(written)):
            self._notes.warn(f"cache_directory {written} is ignored: there is no such folder.")
            return None
        return self._scanner.roots.check(self._source.parent / written)
