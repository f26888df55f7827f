"""A dataset's pictures and clips with their captions, paired as training pairs them. No picture is opened."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..data.items.probe_cache import ProbeCache
from ..data.load import Sources, read_captions
from ..data.sources.metadata import json_caption
from ..data.sources.scan import File, fold, stem_of
from ..data.sources.subsets import SourceEntry, Subset
from ..media.types import suffix_of
from ..progress import Progress, silent

TEXT_SUFFIXES = (".txt", ".caption", ".tags")
"""Of the caption files that are ever written."""


class Caption(NamedTuple):
    text: str | None
    """As the user wrote it. None if there is none."""
    file: str | None
    """Where a new text goes. None if `problem` says why it cannot be changed."""
    in_file: bool
    """`file` exists and holds `text`. Otherwise any text is a table's or a JSON file's, which `file` would replace."""
    problem: str = ""


@dataclass(frozen=True)
class Entry:
    source: SourceEntry
    caption: Caption
    regularisation: bool


def inventory(sources: Sources, memo_dir: Path | None = None, progress: Progress = silent) -> list[Entry]:
    """An entry for each file, also for those that are left out. With `memo_dir`, unchanged captions are not opened."""
    memo = ProbeCache(memo_dir, sources.source, "inventory")
    files = [entry.caption_file for subset in sources.subsets for entry in subset.entries if entry.caption_file]
    try:
        texts = read_captions(memo, files, progress)
    finally:
        memo.save(sources.scanner.seen)
    is_folder = sources.source.is_dir()
    entries = [entry for subset in sources.subsets for entry in _entries(subset, texts, is_folder)]
    return list({entry.source.media.path: entry for entry in entries}.values())


def _entries(subset: Subset, texts: dict[str, Any], is_folder: bool) -> Iterator[Entry]:
    listed = not is_folder and any(entry.caption is not None or entry.frames for entry in subset.entries)
    suffix = suffix_of(subset.settings.get("caption_extension") or "")
    stems = [stem_of(entry.media.path) for entry in subset.entries]
    shared = _repeated(stems, subset.entries)
    for entry, stem in zip(subset.entries, stems, strict=True):
        new_file = (entry.media.path if fold(stem) in shared else stem) + (
            suffix if suffix in TEXT_SUFFIXES else ".txt"
        )
        if listed or (entry.alternatives and not entry.caption_file):
            caption = Caption(entry.caption, None, False, "The caption is in a metadata file: change it there")
        elif entry.caption_file:
            caption = _from_file(entry.caption_file, texts[entry.caption_file.path], new_file)
        else:
            caption = Caption(entry.caption, new_file, False)
        yield Entry(entry, caption, bool(subset.settings.get("is_reg")))


def _repeated(stems: list[str], entries: list[SourceEntry]) -> set[str]:
    """Such as that of a.png and a.jpg, which need a caption each."""
    owners: dict[str, str] = {}
    pairs = zip(map(fold, stems), entries, strict=True)
    return {stem for stem, entry in pairs if owners.setdefault(stem, entry.media.path) != entry.media.path}


def _from_file(file: File, read: Any, new_file: str) -> Caption:
    suffix = suffix_of(file.path)
    name = os.path.basename(file.path)
    if suffix == ".json":
        found = None if isinstance(read, str) else json_caption(read[0])[0]
        if found and found.alternatives:
            return Caption(found.text, None, False, f"{name} lists several captions: change them there")
        return Caption(found.joined(",", False) if found else None, new_file, False)
    if isinstance(read, str):
        return Caption(None, None, False, f"{name} cannot be read ({read}): save it again as UTF-8 text")
    if suffix not in TEXT_SUFFIXES:
        return Caption(read[0], None, False, f"Only {', '.join(TEXT_SUFFIXES)} files are changed: edit {name} itself")
    return Caption(read[0], file.path, True)
