"""Finding pictures, clips and their caption files in folders."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...media.types import MEDIA_SUFFIXES, suffix_of
from ..limits import MAX_DEPTH
from ..notes import Notes
from .scan import EXPORT_MARKER, Listing, Scanner, stem_of
from .subsets import SourceEntry, Subset

_CAPTION_SUFFIXES = (".txt", ".caption")
_COMPANION_SUFFIXES = frozenset(
    (".txt", ".caption", ".tags", ".json", ".jsonl", ".toml", ".yaml", ".csv", ".md", ".npz", ".safetensors")
) | {".db", ".ini", ".xmp", ".aae", ".bak", ".log"}
_NUMBERED = re.compile(r"([0-9]+)_(.*)", re.DOTALL)
_MAX_FOLDER_REPEATS = 999
_REGULARISATION_FOLDERS = ("reg", "regularization", "regularisation")


def walk(source: Path, scanner: Scanner, notes: Notes) -> list[Subset]:
    """A subset for every folder under `source` that holds media."""
    subsets: list[Subset] = []
    visited: set[Path] = set()
    unnumbered: list[Path] = []

    def visit(folder: Path, inherited: dict[str, Any], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise KilnError(f"{folder} lies over {MAX_DEPTH} folders deep: choose a folder nearer to the pictures.")
        real = scanner.roots.check(folder)
        if real in visited or (depth and source.is_relative_to(real)):
            notes.name("Folder reached a second time through a link, and read once", folder)
            return
        visited.add(real)
        try:
            listing = scanner.listing(real)
        except KilnError as error:
            if not (depth and isinstance(error.__cause__, OSError)):
                raise
            notes.skip(folder, "unreadable: the folder cannot be listed")
            return
        if depth and EXPORT_MARKER in listing.files:
            return
        settings = inherited | _named_settings(folder, depth, notes)
        if entries := folder_entries(listing, None, scanner, notes):
            subsets.append(Subset(folder.name, entries, settings))
            if not settings:
                unnumbered.append(folder)
        for name in listing.folders:
            visit(real / name, settings, depth + 1)

    visit(source, {}, 0)
    if len(unnumbered) < len(subsets):
        for folder in unnumbered:
            notes.name("Folder without a repeat count, which sd-scripts would leave out, used once per epoch", folder)
    return subsets


def _named_settings(folder: Path, depth: int, notes: Notes) -> dict[str, Any]:
    """What a name such as `10_ohwx woman` says."""
    match = _NUMBERED.fullmatch(folder.name)
    if not match:
        return {}
    if int(match[1]) > _MAX_FOLDER_REPEATS:
        notes.name(f"Folder number over {_MAX_FOLDER_REPEATS}, taken for a date and not a repeat count", folder)
        return {}
    settings = {"num_repeats": int(match[1]), "class_tokens": match[2].strip()}
    if depth > 1 and folder.parent.name.lower() in _REGULARISATION_FOLDERS:
        notes.name("Folder taken as regularisation pictures", folder)
        settings["is_reg"] = True
    return settings


def folder_entries(listing: Listing, caption_suffix: str | None, scanner: Scanner, notes: Notes) -> list[SourceEntry]:
    """The media directly in a folder. `caption_suffix` is the one that a config expects, if there is a config."""
    suffixes = list(dict.fromkeys((caption_suffix or ".txt", *_CAPTION_SUFFIXES)))
    stems = Counter(map(stem_of, listing.media))
    used = set()
    entries = []
    for name in listing.media:
        media = scanner.file(listing, name)
        stem = stem_of(name)
        # Of two files with one stem, each prefers a caption that carries its whole name.
        bases = (name, stem) if stems[stem] > 1 else (stem, name)
        caption = listing.find(base + suffix for suffix in suffixes for base in bases)
        if caption:
            used.add(caption)
            if stems[stem] > 1 and len(caption) < len(name + suffix_of(caption)):
                notes.name("Files that share a name, and so a caption", media.path)
            if caption_suffix is not None and not (caption_suffix and caption.lower().endswith(caption_suffix.lower())):
                expected = f"No {caption_suffix} file" if caption_suffix else "No caption_extension in the config"
                notes.name(f"{expected}, so {suffix_of(caption)} captions are read in", listing.folder)
        entries.append(SourceEntry(media, scanner.file(listing, caption) if caption else None))

    for name, entry in listing.files.items():
        suffix = suffix_of(name)
        if name in used or suffix in MEDIA_SUFFIXES or name.startswith("."):
            continue
        if suffix == suffixes[0] and entries:
            notes.name("Caption file that no picture or clip uses", entry.path)
        elif suffix not in _COMPANION_SUFFIXES and suffix not in suffixes:
            notes.name("Not a picture or clip by its extension, and left out", entry.path)
    return entries
