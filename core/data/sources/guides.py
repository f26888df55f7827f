"""Folders of references and of masks under a plain folder, known by their names and by their pictures' names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...media.types import PICTURE_SUFFIXES, suffix_of
from ..notes import Notes
from .folders import Folder
from .numbering import target_and_number
from .references import NOT_USED, Pairing
from .scan import File, fold, stem_of
from .subsets import SourceEntry

_CONTENTS = "([-_ ]?(images?|imgs?|pictures|data|dir))?"
_NUMBER = "([-_ ]?[0-9]{1,3})?"
_REFERENCES = re.compile(rf"(control|ctrl|conditioning|reference|ref|before)s?{_CONTENTS}{_NUMBER}", re.IGNORECASE)
# People also keep the pictures that they train on under these names.
_PERHAPS_REFERENCES = re.compile(rf"(source|src|input|original)s?{_CONTENTS}{_NUMBER}", re.IGNORECASE)
_EDITED_PICTURE = re.compile("before|source|src|input|original", re.IGNORECASE)
_TARGETS = re.compile(rf"([0-9]+_)?(target|after|output|result|edited)s?{_CONTENTS}", re.IGNORECASE)
_MASKS = re.compile(rf"masks?{_CONTENTS}", re.IGNORECASE)

_Link = tuple[Folder, Folder]
"""A folder of guides, and the folder of their targets."""
_Matcher = Callable[[str, set[str]], object]


def take_guides(
    folders: Sequence[Folder], pairing: Pairing, is_reg: Callable[[str], object], notes: Notes
) -> dict[Path, tuple[Path, ...]]:
    """Empties the folders of guides and gives entries their masks. Returns each folder's folders of references."""
    for folder in folders[1:]:
        if folder.listing.folder in pairing.folders:
            _empty(folder, pairing.unused, notes)

    references: dict[Path, list[Path]] = defaultdict(list)
    guides = [folder for folder in folders[1:] if _is_guide(folder)]
    for guide in sorted(guides, key=_order):
        entries = _entries(guide)
        if not entries:
            continue
        masks = bool(_MASKS.fullmatch(guide.path.name))
        found = _targets(guide, _mask_target if masks else target_and_number, is_reg)
        paired = set().union(*(paths for _, paths in found))
        if masks:
            if not any(entry.captioned for entry in entries) and 2 * len(paired) > len(entries):
                _use_masks(guide, _links(guide, found, notes), notes)
        elif _holds_references(guide, found, len(paired), pairing.wanted):
            for own, target in _links(guide, found, notes):
                references[target.path].append(own.listing.folder)
            if not found:
                notes.name("Folder of references, none of which has a target's name, so they are not used", guide.path)
            elif not pairing.wanted:
                notes.name(NOT_USED, guide.path)
            _empty(guide, pairing.unused, notes)
        elif 2 * len(paired) > len(entries):
            advice = "name it in reference_folders" if pairing.wanted else "move it out, as the model takes none"
            notes.name(f"Folder trained on like the others; if it holds references, {advice}", guide.path)
    return {path: tuple(found) for path, found in references.items()}


def _is_guide(folder: Folder) -> bool:
    return any(pattern.fullmatch(folder.path.name) for pattern in (_REFERENCES, _PERHAPS_REFERENCES, _MASKS))


def _order(guide: Folder) -> tuple[bool, int, str]:
    """The picture to edit comes first, and the others by number."""
    name = guide.path.name
    return not _EDITED_PICTURE.match(name), int(re.sub("[^0-9]", "", name) or -1), name.lower()


def _holds_references(guide: Folder, found: Sequence[tuple[Folder, set[str]]], paired: int, wanted: bool) -> bool:
    """Pictures with captions are there to be trained on, but for a `before` whose `after` has all their names."""
    entries, plain = _entries(guide), _REFERENCES.fullmatch(guide.path.name)
    if any(entry.captioned for entry in entries):
        targets = [target for target, _ in found if _TARGETS.fullmatch(target.path.name) and target is not guide.parent]
        captioned = any(entry.captioned for target in targets for entry in _entries(target))
        return bool(wanted and plain and captioned and paired == len(entries))
    if not plain:
        return wanted and 2 * paired > len(entries)
    return bool(paired or (wanted and guide.parent and len(_entries(guide.parent)) > len(entries)))


def _targets(guide: Folder, match: _Matcher, is_reg: Callable[[str], object]) -> list[tuple[Folder, set[str]]]:
    """The folder above and those beside, each with the guide's pictures that are named after its own, if any are."""
    assert guide.parent
    beside = [
        folder
        for name, folder in guide.parent.children.items()
        if folder is not guide
        and not is_reg(name)
        and (not _is_guide(folder) or any(entry.captioned for entry in folder.entries))
    ]
    found = []
    for candidate in (guide.parent, *beside):
        paths = set()
        for own, target in _mirrored(guide, candidate):
            stems = {fold(stem_of(_name(entry))) for entry in target.entries}
            paths |= {entry.media.path for entry in own.entries if match(_name(entry), stems)}
        if paths:
            found.append((candidate, paths))
    return found


def _links(guide: Folder, found: Sequence[tuple[Folder, set[str]]], notes: Notes) -> list[_Link]:
    """Names such as 1.png recur. Then the guides are a `target` folder's, else those of the folder that holds them."""
    targets = [target for target, _ in found]
    if sum(len(paths) for _, paths in found) > len(set().union(*(paths for _, paths in found))):
        named = [target for target in targets if _TARGETS.fullmatch(target.path.name)]
        targets = named if len(named) == 1 else [target for target in targets if target is guide.parent]
        if not targets:
            problem = "Folder that is not used, as its pictures are named after those of several folders"
            notes.name(f"{problem}; move it into the one that it belongs to", guide.path)
    return [link for target in targets for link in _mirrored(guide, target) if link[0].entries and link[1].entries]


def _mirrored(guide: Folder, target: Folder) -> Iterator[_Link]:
    yield guide, target
    for name, child in guide.children.items():
        if name in target.children:
            yield from _mirrored(child, target.children[name])


def _mask_target(name: str, stems: set[str]) -> str | None:
    """Of `a.png`, `a.jpg.png` or `a_mask.png`."""
    stem = fold(stem_of(name))
    return next(filter(stems.__contains__, (stem, re.sub(r"[-_. ]mask$|\.[a-z][a-z0-9]{1,3}$", "", stem))), None)


def _use_masks(guide: Folder, links: Sequence[_Link], notes: Notes) -> None:
    used = set()
    for own, target in links:
        stems = {fold(stem_of(_name(entry))) for entry in target.entries}
        stills = [entry for entry in own.entries if suffix_of(_name(entry)) in PICTURE_SUFFIXES]
        exact = {fold(base): entry.media for entry in stills for base in (_name(entry), stem_of(_name(entry)))}
        masks: dict[str | None, File] = {_mask_target(_name(entry), stems): entry.media for entry in reversed(stills)}
        for place, entry in enumerate(target.entries):
            mask = entry.mask or exact.get(fold(_name(entry))) or masks.get(fold(stem_of(_name(entry))))
            if mask:
                target.entries[place] = entry._replace(mask=mask)
                used.add(mask.path)
            else:
                notes.name(
                    f"No mask in the folder {guide.path.name}, so it is trained on without one", entry.media.path
                )
        notes.name("Masks weigh the loss, where white counts, from", own.path)
    for folder in _tree(guide):
        folder.entries = [entry for entry in folder.entries if entry.media.path not in used]
    _empty(guide, "unused mask: it is no still picture, or its picture is missing or has another mask", notes)


def _empty(guide: Folder, reason: str, notes: Notes) -> None:
    for folder in _tree(guide):
        for entry in folder.entries:
            notes.skip(entry.media.path, reason)
        folder.entries = []


def _tree(folder: Folder) -> list[Folder]:
    return [own for own, _ in _mirrored(folder, folder)]


def _entries(folder: Folder) -> list[SourceEntry]:
    return [entry for own in _tree(folder) for entry in own.entries]


def _name(entry: SourceEntry) -> str:
    return os.path.basename(entry.media.path)
