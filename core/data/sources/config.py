"""Checking a dataset config of either dialect, and applying its inheritance."""

import difflib
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import KilnError
from ..limits import MAX_SUBSETS
from ..notes import Notes
from .schema import FORMER_NAMES, KEYS, MUSUBI_SOURCES, PRESERVATION_ADVICE, SD_SOURCES, key_named
from .subsets import Dialect

_SECTIONS = ("general", "datasets", "subsets")
_SD_BUCKET_KEYS = ("min_bucket_reso", "max_bucket_reso", "bucket_reso_steps")
_MAX_UNKNOWN_KEYS = 200


class Section(NamedTuple):
    """One source of media, with the keys that apply to it."""

    label: str
    """Where it stands in the config, for messages."""
    group: int
    dialect: Dialect
    settings: dict[str, Any]


def resolve(document: dict[str, Any], path: Path, notes: Notes) -> list[Section]:
    """A value comes from the subset, else its dataset, else `[general]`."""
    reader = _TableReader(path, notes)
    general = document.get("general", {})
    if not isinstance(general, dict):
        raise KilnError(f"general in {path} is not a table: write it as [general].")
    inherited = reader.values(document, "the top level", "general", "datasets") | reader.values(general, "[general]")

    sections = []
    datasets = reader.tables(document, "datasets")
    if not datasets:
        raise KilnError(
            f"{path} has no [[datasets]]{reader.misspelling(document, 'datasets')}: "
            "give the dataset config, not the training settings, which the command line reads with --config."
        )
    for group, dataset in enumerate(datasets):
        label = f"dataset {group + 1}"
        shared = inherited | reader.values(dataset, label, "subsets")
        subsets = reader.tables(dataset, "subsets")
        for number, subset in enumerate(subsets, 1):
            sublabel = f"{label}, subset {number}"
            sections.append(reader.section(sublabel, group, shared | reader.values(subset, sublabel), subset))
        if not subsets:
            sections.append(reader.section(label, group, shared, dataset))
        if len(sections) > MAX_SUBSETS:
            raise KilnError(f"{path} has over {MAX_SUBSETS:,} subsets: merge some of its folders.")
    return sections


def checked(table: dict[str, Any], path: Path, notes: Notes) -> dict[str, Any]:
    """Keys that were given for `path` from outside, in their usual form."""
    return _TableReader(path, notes).values(table, "its dataset table")


def suggestion(name: str, known: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(name[:64].strip().lower().replace("-", "_"), list(known), 1, 0.7)
    return close[0] if close else None


class _TableReader:
    def __init__(self, path: Path, notes: Notes) -> None:
        self._path = path
        self._notes = notes
        self._unknown = 0

    def tables(self, parent: dict[str, Any], name: str) -> list[dict[str, Any]]:
        value = parent.get(name) or []
        tables = [value] if isinstance(value, dict) else value
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            header = name if name == "datasets" else f"datasets.{name}"
            raise KilnError(f"{name} in {self._path} is not a list of tables: start each with [[{header}]].")
        return tables

    def values(self, table: dict[str, Any], label: str, *children: str) -> dict[str, Any]:
        values = {}
        for name, value in table.items():
            if name in children or value is None:
                continue
            key = key_named(name)
            if key is None:
                self._unknown_key(name, label)
                continue
            try:
                values[FORMER_NAMES.get(name, name)] = key.parse(value)
            except ValueError as error:
                raise KilnError(
                    f"{self._path} has {name} = {reprlib.repr(value)} in {label}: make it {error}."
                ) from None
            if name == "custom_attributes" and isinstance(value, dict) and value.get("diff_output_preservation"):
                self._notes.warn(
                    "custom_attributes is ignored, so diff_output_preservation's pictures are trained on as they "
                    f"are: {PRESERVATION_ADVICE}."
                )
            elif key.ignored and value != key.default:
                self._notes.warn(f"{name} is ignored: {key.ignored}.")
        return values

    def section(self, label: str, group: int, settings: dict[str, Any], table: dict[str, Any]) -> Section:
        sd = [name for name in SD_SOURCES if settings.get(name)]
        musubi = [name for name in MUSUBI_SOURCES if settings.get(name)]
        if not sd and not musubi:
            hint = self.misspelling(table, "subsets", *SD_SOURCES, *MUSUBI_SOURCES)
            raise KilnError(
                f"{self._path} names no media in {label}{hint}: set one of {', '.join(SD_SOURCES + MUSUBI_SOURCES)}."
            )
        if len(musubi) + bool(sd) > 1:
            raise KilnError(f"{self._path} has {' and '.join(sd + musubi)} in {label}: give each its own dataset.")
        if musubi:
            for name in filter(settings.__contains__, _SD_BUCKET_KEYS):
                self._notes.warn(f"{name} is ignored beside {musubi[0]}, which selects musubi-tuner's bucket rule.")
        return Section(label, group, "sd" if sd else "musubi", settings)

    def misspelling(self, table: dict[str, Any], *wanted: str) -> str:
        for name in table:
            if name not in KEYS and name not in _SECTIONS and (meant := suggestion(name, wanted)):
                return f" (is {name[:64]!r} meant to be {meant}?)"
        return ""

    def _unknown_key(self, name: str, label: str) -> None:
        self._unknown += 1
        if self._unknown > _MAX_UNKNOWN_KEYS:
            raise KilnError(f"{self._path} has over {_MAX_UNKNOWN_KEYS} unknown keys: give a dataset config.")
        if name in _SECTIONS:
            raise KilnError(
                f"{self._path} has {name} in {label}: write [general], then [[datasets]], then [[datasets.subsets]]."
            )
        meant = suggestion(name, (*KEYS, *_SECTIONS))
        hint = f": did you mean {meant}?" if meant else "."
        self._notes.warn(f"Unknown key {name[:64]!r} in {label} is ignored{hint}")
