"""Decisions that need all items: which are held out, and how often regularisation pictures come up."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..notes import NOT_NEEDED, Notes
from ..types import Item

Split = tuple[float, int]
"""The share to hold out, and the seed."""


def hold_out(items: Sequence[Item], splits: Sequence[Split], notes: Notes) -> list[Item]:
    """Mark validation items. Whole files are chosen, by content, so windows and copies of one stay together."""
    pools: dict[tuple[int, Split], set[str]] = defaultdict(set)
    for item, split in zip(items, splits, strict=True):
        if split[0] and not item.regularisation:
            pools[item.group, split].add(item.digest)

    held = set()
    for (group, (share, seed)), digests in pools.items():
        count = len(digests) if share == 1 else min(max(1, int(len(digests) * share + 1e-9)), len(digests) - 1)
        if not count:
            notes.warn("One file cannot be split, so it is trained on and not held out for validation.")
        ranked = sorted((hashlib.sha256(f"{seed}:{digest}".encode()).digest(), digest) for digest in digests)
        held |= {(group, digest) for _, digest in ranked[:count]}

    marked = [
        replace(item, validation=True, repeats=1) if (item.group, item.digest) in held else item for item in items
    ]
    trained = {item.digest for item in marked if not item.validation}
    for item in marked:
        if item.validation and item.digest in trained:
            notes.name("Held out for validation in one dataset but trained on in another", item.path)
    return marked


def match_regularisation(items: Sequence[Item], notes: Notes) -> list[Item]:
    """Repeat or cut each group's regularisation items until they come up as often as its training items."""
    wanted: dict[int, int] = defaultdict(int)
    members: dict[int, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        if item.validation:
            continue
        if item.regularisation:
            members[item.group].append(index)
        else:
            wanted[item.group] += item.repeats

    repeats: dict[int, int] = {}
    for group, indices in members.items():
        # File by file, or a cut would leave only the first of several resolutions.
        first = {items[index].path: index for index in reversed(indices)}
        indices.sort(key=lambda index: first[items[index].path])
        missing = wanted[group]
        for index in indices:
            repeats[index] = min(items[index].repeats, missing)
            missing -= repeats[index]
        each, extra = divmod(missing, len(indices))
        for position, index in enumerate(indices):
            repeats[index] += each + (position < extra)

    matched = []
    used = {(items[index].group, items[index].path) for index, count in repeats.items() if count}
    for index, item in enumerate(items):
        if index not in repeats:
            matched.append(item)
        elif repeats[index]:
            matched.append(replace(item, repeats=repeats[index]))
        elif (item.group, item.path) not in used:
            notes.skip(item.path, f"{NOT_NEEDED}: its dataset has more regularisation pictures than training samples")
    return matched
