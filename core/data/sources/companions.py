"""Pairing the pictures and clips of one folder with the captions and masks beside them."""

import re
from collections import Counter
from collections.abc import Collection

from ...media.types import MEDIA_SUFFIXES, PICTURE_SUFFIXES, suffix_of
from ..notes import Notes
from .scan import Listing, Scanner, fold, stem_of
from .subsets import SourceEntry

_CAPTION_SUFFIXES = (".txt", ".caption", ".json")
_QUIET_SUFFIXES = frozenset(
    (".txt", ".caption", ".tags", ".json", ".jsonl", ".toml", ".yaml", ".yml", ".csv", ".tsv", ".md", ".npz")
) | {".safetensors", ".db", ".ini", ".xmp", ".aae", ".bak", ".log"}
_LABEL = re.compile(r"(.*)-(mask|cond)label([0-9]*)", re.IGNORECASE | re.DOTALL)
_MASK_LIKE = re.compile(r"(.+)[-_. ]mask", re.IGNORECASE | re.DOTALL)


def folder_entries(
    listing: Listing, hidden: Collection[str], caption_suffix: str | None, scanner: Scanner, notes: Notes
) -> list[SourceEntry]:
    """The media directly in a folder. `caption_suffix` is the one that a config expects, if there is a config."""
    suffixes = list(dict.fromkeys((caption_suffix or ".txt", *_CAPTION_SUFFIXES)))
    labels = {name: match for name in listing.media if (match := _LABEL.fullmatch(stem_of(name)))}
    media = [name for name in listing.media if name not in labels and name not in hidden]
    masks = _masks(listing, media, labels, notes)
    stems = Counter(map(stem_of, media))
    used = set(hidden)
    entries = []
    for name in media:
        file = scanner.file(listing, name)
        stem = stem_of(name)
        # Of two files with one stem, each prefers a caption that carries its whole name.
        bases = (name, stem) if stems[stem] > 1 else (stem, name)
        caption = listing.find(base + suffix for suffix in suffixes for base in bases)
        if caption:
            used.add(caption)
            if stems[stem] > 1 and len(caption) < len(name + suffix_of(caption)):
                notes.name("Files that share a name, and so a caption", file.path)
            if caption_suffix is not None and not (caption_suffix and caption.lower().endswith(caption_suffix.lower())):
                expected = f"No {caption_suffix} file" if caption_suffix else "No caption_extension in the config"
                notes.name(f"{expected}, so {suffix_of(caption)} captions are read in", listing.folder)
            if (json := listing.find(f"{base}.json" for base in bases)) not in (None, caption):
                notes.name("JSON file that is not read, as its picture has a caption file", listing.folder / str(json))
        elif (like := _MASK_LIKE.fullmatch(stem)) and like[1] in stems:
            notes.skip(
                file.path, "looks like a mask: end its name in -masklabel to use it, or caption it to train on it"
            )
            continue
        caption_file = scanner.file(listing, caption) if caption else None
        mask = scanner.file(listing, masks[name]) if name in masks else None
        entries.append(SourceEntry(file, caption_file, mask=mask))

    for name, entry in listing.files.items():
        suffix = suffix_of(name)
        if name in used or suffix in MEDIA_SUFFIXES or name.startswith("."):
            continue
        if suffix == suffixes[0] and entries:
            notes.name("Caption file that no picture or clip uses", entry.path)
        elif suffix not in _QUIET_SUFFIXES and suffix not in suffixes:
            notes.name("Not a picture or clip by its extension, and left out", entry.path)
    return entries


def picture_named_as(listing: Listing, name: str) -> str | None:
    """The picture in a folder of masks that goes with the file `name`."""
    return listing.find([name, *(base + suffix for base in (stem_of(name), name) for suffix in PICTURE_SUFFIXES)])


def _masks(listing: Listing, media: list[str], labels: dict[str, re.Match[str]], notes: Notes) -> dict[str, str]:
    """Each file's mask, from OneTrainer's `a-masklabel.png`. Of numbered ones, the first counts."""
    first: dict[str, str] = {}
    for name, match in sorted(labels.items(), key=lambda label: int(label[1][3] or -1)):
        if match[2].lower() == "mask":
            first.setdefault(fold(match[1]), name)
    masks = {name: mask for name in media if (mask := first.get(fold(name)) or first.get(fold(stem_of(name))))}
    used = set(masks.values())
    for name, match in labels.items():
        if match[2].lower() == "cond":
            notes.skip(listing.folder / name, "conditioning picture: OneTrainer's -condlabel is for inpainting models")
        elif name not in used:
            notes.skip(listing.folder / name, "unused mask: its picture is missing, or has another mask")
    return masks
