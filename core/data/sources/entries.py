"""From the path that a user gives to its subsets. Only configs and metadata files are opened."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ...errors import KilnError
from ..limits import MAX_CONFIG_BYTES, MAX_METADATA_BYTES, MAX_YAML_BYTES
from ..notes import Notes
from .companions import picture_named_as
from .config import Section, checked, resolve
from .documents import parse_toml, parse_yaml, read_document
from .folders import read_folders
from .layout import folder_subsets
from .locate import Locator, is_foreign
from .metadata import METADATA_SUFFIXES, listed_entries, parse_metadata
from .references import Pairing, named_folders, with_references
from .scan import Scanner
from .schema import MUSUBI_SOURCES
from .subsets import SourceEntry, Subset
from .trainers.recognise import other_trainers_subsets

_YAML_SUFFIXES = (".yaml", ".yml")
_MAX_BYTES = {
    ".toml": MAX_CONFIG_BYTES,
    **dict.fromkeys(_YAML_SUFFIXES, MAX_YAML_BYTES),
    **dict.fromkeys(METADATA_SUFFIXES, MAX_METADATA_BYTES),
}


def discover(
    source: Path,
    scanner: Scanner,
    notes: Notes,
    takes_references: bool = False,
    reference_folders: str = "",
    config_keys: dict[str, Any] | None = None,
) -> list[Subset]:
    """`source` has been through the roots. `config_keys` is as in `DatasetOptions`."""
    keys = dict(config_keys or {})
    pairing = Pairing(takes_references, named_folders(reference_folders, source, scanner.roots))
    regularisation = keys.pop("reg_data_dir", None)
    if regularisation and (keys.get("metadata_file") or not os.path.isdir(source)):
        notes.warn("reg_data_dir is ignored beside a dataset config or a metadata file, as in sd-scripts.")
    if not os.path.isdir(source):
        if keys.pop("metadata_file", None):
            notes.warn(f"The dataset table's metadata_file is ignored, as {source.name} lists the files.")
        subsets = _file_subsets(source, keys, scanner, notes)
    elif keys.get("metadata_file"):
        subsets = _SourceReader(source, scanner, notes).config({"datasets": [keys | {"image_dir": str(source)}]})
    else:
        subsets = _folder_subsets(source, regularisation, checked(keys, source, notes), pairing, scanner, notes)
    return with_references(subsets, source, pairing, scanner, notes)


def _folder_subsets(
    source: Path, regularisation: Any, keys: dict[str, Any], pairing: Pairing, scanner: Scanner, notes: Notes
) -> list[Subset]:
    """`enable_bucket`, on or off, chooses sd-scripts' rule for sizes."""

    def read(folder: Path, settings: dict[str, Any]) -> list[Subset]:
        found = _over(settings, folder_subsets(folder, pairing, scanner, notes, settings.get("caption_extension")))
        return [replace(subset, dialect="sd") for subset in found] if "enable_bucket" in settings else found

    subsets = read(source, keys)
    if regularisation:
        locator = Locator(source, [source.parent], scanner.roots, notes)
        subsets += read(locator.require("reg_data_dir", str(regularisation), folder=True), keys | {"is_reg": True})
    return subsets


def _file_subsets(source: Path, keys: dict[str, Any], scanner: Scanner, notes: Notes) -> list[Subset]:
    if os.path.islink(source):
        raise KilnError(f"{source} is a link that leads back to itself: give the real path.")
    if not os.path.exists(source):
        raise KilnError(f"{source} does not exist: name a folder of pictures or clips, or a dataset config.")
    suffix = source.suffix.lower()
    if suffix not in _MAX_BYTES:
        raise KilnError(f"{source} is not a folder or a .toml, .yaml, .json, .jsonl or .csv file: name one of those.")

    text = read_document(source, _MAX_BYTES[suffix], scanner, notes)
    if suffix in METADATA_SUFFIXES:
        document = parse_metadata(text, source, notes)
    else:
        document = parse_toml(text, source) if suffix == ".toml" else parse_yaml(text, source, notes)
    if (subsets := other_trainers_subsets(document, source, scanner, notes)) is not None:
        return _over(checked(keys, source, notes), subsets)
    if suffix in _YAML_SUFFIXES:
        raise KilnError(
            f"{source} is not an ai-toolkit job, the one kind of YAML that is read: give the folder instead."
        )
    if suffix != ".toml" and not _is_config(document):
        listed = Subset(source.stem, listed_entries(document, source, [source.parent], {}, scanner, notes))
        return _over(checked(keys, source, notes), [listed])
    if len(text) > MAX_CONFIG_BYTES:
        raise KilnError(f"{source} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config: shorten it.")
    return _SourceReader(source, scanner, notes).config(keys | document)


def _over(keys: dict[str, Any], subsets: list[Subset]) -> list[Subset]:
    return [replace(subset, settings={**keys, **subset.settings}) for subset in subsets]


def _is_config(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    # A metadata file may describe pictures named general.png or datasets.png.
    sections = [document[name] for name in ("general", "datasets") if name in document]
    return any(isinstance(s, list) or (isinstance(s, dict) and not s.keys() & {"caption", "tags"}) for s in sections)


class _SourceReader:
    """For the configs of sd-scripts and musubi-tuner."""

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

    def _subset(self, section: Section, key: str, origin: Path) -> Subset:
        settings = section.settings
        if key.endswith("_file"):
            bases = [origin.parent, self._source.parent]
            if settings.get("image_dir"):
                bases.insert(0, self._locator.require("image_dir", settings["image_dir"], folder=True))
            text = read_document(origin, MAX_METADATA_BYTES, self._scanner, self._notes)
            document = parse_metadata(text, origin, self._notes)
            entries = listed_entries(document, origin, bases, settings, self._scanner, self._notes)
            name = bases[0].name if settings.get("image_dir") else origin.stem
        else:
            suffix = settings.get("caption_extension", ".caption" if section.dialect == "sd" else "")
            [folder] = read_folders(origin, self._scanner, self._notes, caption_suffix=suffix, nested=False)
            entries = folder.entries
            name = origin.name
            if not entries and folder.listing.folders:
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
            if found := picture_named_as(listing, os.path.basename(entry.media.path)):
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
