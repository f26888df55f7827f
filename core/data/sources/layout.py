"""A folder as the source: what the names of the folders under it say."""

import re
from pathlib import Path
from typing import Any

from ...report import printable
from ..notes import Notes
from .folders import drop_guides, read_folders
from .guides import take_guides
from .references import Pairing
from .scan import Scanner
from .subsets import Subset

_NUMBERED = re.compile(r"([0-9]+)_(.*)", re.DOTALL)
_MAX_FOLDER_REPEATS = 999
_CONTENTS = "(images?|imgs?|pictures|pics|photos|data|dataset|set|dir|folder|data[-_ ]dir)"
_REGULARISATION = re.compile(
    rf"regs?([-_ ]?{_CONTENTS})?|(class|prior)[-_ ]?(images|imgs|data|data[-_ ]dir)|{_CONTENTS}[-_ ]reg"
    r"|(?![0-9]+_).*(regulari[sz]ation|正则化|正則化).*",
    re.IGNORECASE,
)
# Reg is also a character's name, and a class may be a school's.
_PERHAPS_REGULARISATION = re.compile(r"(?<![a-z])(regs?|regulari[sz]ation)(?![a-z])|^(class|prior)$", re.IGNORECASE)
_HELD_OUT_ELSEWHERE = ("val", "valid", "validation", "test", "eval")


def folder_subsets(
    source: Path, pairing: Pairing, scanner: Scanner, notes: Notes, caption_suffix: str | None = None
) -> list[Subset]:
    """A subset for every folder under `source` that holds media."""
    subsets: list[Subset] = []
    settings_of: dict[Path, dict[str, Any]] = {}
    unnumbered: list[Path] = []
    folders = read_folders(source, scanner, notes, caption_suffix=caption_suffix)
    references = take_guides(folders, pairing, _REGULARISATION.fullmatch, notes)
    drop_guides(folders, notes)
    for folder in folders:
        settings = _numbered_settings(folder.path, notes)
        if folder.parent:
            settings = settings_of[folder.parent.path] | settings
            settings |= {} if "is_reg" in settings else _role_settings(folder.path, notes)
        settings_of[folder.path] = settings
        entries = folder.entries if settings else folder.tables.listed_only(folder.entries)
        if entries:
            subsets.append(
                Subset(folder.path.name, entries, settings, reference_folders=references.get(folder.path, ()))
            )
            if not settings:
                unnumbered.append(folder.path)
    if any("num_repeats" in subset.settings for subset in subsets):
        for path in unnumbered:
            notes.name("Folder without a repeat count, which sd-scripts would leave out, used once per epoch", path)
    return subsets


def _numbered_settings(folder: Path, notes: Notes) -> dict[str, Any]:
    """What a name such as `10_ohwx woman` says."""
    match = _NUMBERED.fullmatch(folder.name)
    if not match:
        return {}
    if int(match[1]) > _MAX_FOLDER_REPEATS:
        notes.name(f"Folder number over {_MAX_FOLDER_REPEATS}, taken for a date and not a repeat count", folder)
        return {}
    if printable(folder.name) != folder.name:
        notes.name("Folder name is not UTF-8, so a caption made from it has ? for some letters; rename it", folder)
    return {"num_repeats": int(match[1]), "class_tokens": printable(match[2]).strip()}


def _role_settings(folder: Path, notes: Notes) -> dict[str, Any]:
    if _REGULARISATION.fullmatch(folder.name):
        notes.name("Folder taken as regularisation pictures", folder)
        return {"is_reg": True}
    if _PERHAPS_REGULARISATION.search(folder.name):
        notes.name(
            "Folder trained on as the concept; if it is for regularisation, put it in a folder named reg", folder
        )
    elif folder.name.lower() in _HELD_OUT_ELSEWHERE:
        notes.name("Folder trained on like the others; if it is for testing, move it out of the dataset", folder)
    return {}
