"""A folder of another trainer's config with its settings, and the subsets that it becomes."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ....errors import KilnError
from ....report import printable
from ...limits import MAX_CAPTION_BYTES, MAX_METADATA_BYTES, MAX_REPEATS, MAX_SUBSETS
from ...notes import Notes
from ..companions import picture_named_as
from ..documents import read_document
from ..folders import drop_guides, read_folders
from ..locate import Locator
from ..metadata import listed_entries, parse_metadata
from ..scan import Scanner, stem_of
from ..subsets import SourceEntry, Subset


@dataclass
class Concept:
    key: str
    """The config's name for `path`."""
    path: str
    settings: dict[str, Any]
    sizes: list[dict[str, Any]]
    """The settings of each resolution. The folder is trained on once for each, or once if there are none."""
    name: str = ""
    repeats: float = 1
    samples: float | None = None
    """Per epoch, instead of `repeats`."""
    nested: bool = False
    media: Literal["pictures", "both"] = "both"
    group: int = 0
    mask_folder: str = ""
    masks_beside: bool = True
    alternatives: bool = False
    """Each line of a caption is a caption."""
    caption_file: str = ""
    """One for all pictures."""
    caption_from_name: bool = False


def concept_subsets(concepts: list[Concept], source: Path, scanner: Scanner, notes: Notes) -> list[Subset]:
    if sum(len(concept.sizes) or 1 for concept in concepts) > MAX_SUBSETS:
        raise KilnError(f"{source} has over {MAX_SUBSETS:,} subsets: merge some of its folders.")
    reader = _ConceptReader(source, scanner, notes)
    found = [(concept, *reader.read(concept)) for concept in concepts]
    weights = [
        concept.repeats if concept.samples is None else concept.samples / max(1, len(entries))
        for concept, _, entries in found
    ]
    # Those trainers draw other pictures in each epoch. A longer epoch keeps both the shares and every picture.
    least = min([1, *filter(None, weights)])
    if max(weights) > least * MAX_REPEATS:
        raise KilnError(f"{source} gives one concept over {MAX_REPEATS:,} times the repeats of another: even them out.")
    if least < 1:
        notes.warn(
            f"A concept has under one repeat, so an epoch is made {1 / least:.3g} times as long, at equal shares."
        )

    subsets = []
    for (concept, origin, entries), weight in zip(found, weights, strict=True):
        repeats = round(weight / least, 9)
        if repeats % 1:
            totals = [int(count * repeats + 1e-6) for count in range(len(entries) + 1)]
            entries = [entry._replace(repeats=totals[n + 1] - totals[n]) for n, entry in enumerate(entries)]
        for size in concept.sizes or [{}]:
            settings = concept.settings | size | {"num_repeats": math.ceil(repeats)}
            subsets.append(
                Subset(concept.name or origin.name, entries, settings, "plain", concept.group, concept.media)
            )
    return subsets


class _ConceptReader:
    def __init__(self, source: Path, scanner: Scanner, notes: Notes) -> None:
        self._source = source
        self._scanner = scanner
        self._notes = notes
        self._locator = Locator(source, [source.parent], scanner.roots, notes)

    def read(self, concept: Concept) -> tuple[Path, list[SourceEntry]]:
        listed = concept.path.lower().endswith(".json")
        origin = self._locator.require(concept.key, concept.path, folder=not listed)
        entries = self._listed(origin) if listed else self._found(concept, origin)
        if not entries:
            self._notes.name("No pictures or clips in", origin)
        return origin, self._with_captions(concept, self._with_masks(concept, entries))

    def _listed(self, origin: Path) -> list[SourceEntry]:
        text = read_document(origin, MAX_METADATA_BYTES, self._scanner, self._notes)
        document, bases = parse_metadata(text, origin, self._notes), [origin.parent, self._source.parent]
        return listed_entries(document, origin, bases, {}, self._scanner, self._notes)

    def _found(self, concept: Concept, origin: Path) -> list[SourceEntry]:
        suffix = concept.settings.get("caption_extension")
        folders = read_folders(origin, self._scanner, self._notes, caption_suffix=suffix, nested=concept.nested)
        drop_guides(folders, self._notes)
        if not concept.nested:
            for name in folders[0].listing.folders:
                self._notes.name(f"Folder that {self._source.name} does not search", origin / name)
        return [entry for folder in folders for entry in folder.entries]

    def _with_masks(self, concept: Concept, entries: list[SourceEntry]) -> list[SourceEntry]:
        if not concept.masks_beside and any(entry.mask for entry in entries):
            self._notes.warn(f"The -masklabel files are not used, as {self._source.name} has masked_training off.")
            return [entry._replace(mask=None) for entry in entries]
        if not concept.mask_folder:
            return entries
        listing = self._scanner.listing(self._locator.require("mask_path", concept.mask_folder, folder=True))
        masked = []
        for entry in entries:
            if Path(entry.media.path).parent == listing.folder:
                self._notes.skip(entry.media.path, "a mask: it lies in the mask_path")
            elif found := picture_named_as(listing, os.path.basename(entry.media.path)):
                masked.append(entry._replace(mask=self._scanner.file(listing, found)))
            else:
                self._notes.name("No mask in the mask_path, so the whole picture counts", entry.media.path)
                masked.append(entry)
        self._notes.forget({entry.mask.path for entry in masked if entry.mask}, ("looks like a mask",))
        return masked

    def _with_captions(self, concept: Concept, entries: list[SourceEntry]) -> list[SourceEntry]:
        if concept.caption_from_name:
            stems = (printable(stem_of(os.path.basename(entry.media.path))) for entry in entries)
            return [entry._replace(caption_file=None, caption=stem) for entry, stem in zip(entries, stems, strict=True)]
        if concept.caption_file:
            file = self._locator.require("prompt_path", concept.caption_file, folder=False)
            text = read_document(file, MAX_CAPTION_BYTES, self._scanner, self._notes)
            entries = [entry._replace(caption_file=None, caption=text) for entry in entries]
        return [entry._replace(alternatives=True) for entry in entries] if concept.alternatives else entries
