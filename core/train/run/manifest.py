"""`dataset.json`: the items that a run trains on, so that a change can be named and a renaming undone."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...cache.index import Cache
from ...data.notes import base_folder, short_name
from ...paths import ANYWHERE
from ...report import printable
from .folder import Run
from .records import read_rows, write_rows

_HASH_LENGTH = 16
_MOST_NAMES = 5
_SETTINGS = "the resolution, batch size, trigger word or encoders"


class _Row(NamedTuple):
    name: str
    content: str
    """A hash of the file."""
    use: str
    """A hash of all that training sees of the item, which leaves out its name."""
    held_out: bool
    caption: str = ""
    """A hash. Empty in a row of an earlier release."""


def write_manifest(run: Run, cache: Cache) -> None:
    write_rows(run.dataset_file, _rows(cache))


def recorded_order(run: Run, cache: Cache) -> list[int] | None:
    """The places of the cache's entries in the order that the run knows, if it has these very items in another."""
    record, before = run.recorded(), _recorded(run)
    if not record or record["data"] == cache.digest or len(before) != len(cache.entries):
        return None
    places: dict[str, deque[int]] = defaultdict(deque)
    for place, row in enumerate(_rows(cache)):
        places[row.use].append(place)
    order = [places[row.use].popleft() for row in before if places[row.use]]
    return order if len(order) == len(before) else None


def reordered(cache: Cache, order: list[int] | None) -> Cache:
    return replace(cache, entries=tuple(cache.entries[place] for place in order)) if order else cache


def holds_out_the_same(run: Run, cache: Cache) -> bool:
    before, now = ([row.use for row in rows if row.held_out] for rows in (_recorded(run), _rows(cache)))
    return bool(_recorded(run)) and before == now


def other_data(run: Run, cache: Cache) -> str:
    """How the cache differs from what the run was started on, in words."""
    before, now = _recorded(run), _rows(cache)
    gone, new = _unmatched(before, now), _unmatched(now, before)
    if not before or not (gone or new):
        return f"other data (pictures, captions, their order, {_SETTINGS} have changed)"
    added, removed = _without_counterpart(new, gone, before), _without_counterpart(gone, new, now)
    if len(new) == len(now) > 1 and not added and not removed:
        return f"other data (every item has changed, as it does with {_SETTINGS})"
    changed = {row.name for row in new} | ({row.name for row in gone} & {row.name for row in now})
    sides = {(row.name, row.held_out) for row in before}
    moved = {row.name for row in new if (row.name, not row.held_out) in sides}
    changed -= added | moved
    pictures, captions = (changed & _with_another(field, new, before) for field in ("content", "caption"))
    kinds = {
        "added": added,
        "removed": removed,
        "changed in picture": pictures,
        "changed in caption": captions,
        "changed in caption, mask, size or repeats": changed - pictures - captions,
        "moved across the validation split": moved,
    }
    return f"other data ({'; '.join(f'{kind}: {_listed(names)}' for kind, names in kinds.items() if names)})"


def _rows(cache: Cache) -> list[_Row]:
    base = base_folder(ANYWHERE.check(cache.dataset.options.source))
    return [
        _Row(
            printable(short_name(entry.item.path, base)),
            entry.item.digest[:_HASH_LENGTH],
            hashlib.sha256(entry.signature()).hexdigest()[:_HASH_LENGTH],
            entry.item.validation,
            hashlib.sha256(ascii(entry.item.caption).encode()).hexdigest()[:_HASH_LENGTH],
        )
        for entry in cache.entries
    ]


def _recorded(run: Run) -> list[_Row]:
    return [_Row(*row) for row in read_rows(run.dataset_file)]


def _unmatched(rows: Sequence[_Row], others: Sequence[_Row]) -> list[_Row]:
    """Of equal copies, the ones whose names the other side lacks."""
    spare, names = Counter(row.use for row in others), {row.name for row in others}
    left = []
    for row in sorted(rows, key=lambda row: row.name not in names):
        spare[row.use] -= 1
        if spare[row.use] < 0:
            left.append(row)
    return left


def _without_counterpart(rows: Sequence[_Row], unmatched: Sequence[_Row], others: Sequence[_Row]) -> set[str]:
    """The files that the other side has neither under this name nor, changed, under another."""
    names, contents = {row.name for row in others}, {row.content for row in unmatched}
    return {row.name for row in rows if row.name not in names and row.content not in contents}


def _with_another(field: str, rows: Sequence[_Row], before: Sequence[_Row]) -> set[str]:
    """The files whose hash of this kind was recorded, and differs."""
    known = {(row.name, getattr(row, field)) for row in before if getattr(row, field)}
    names = {name for name, _ in known}
    return {row.name for row in rows if row.name in names and (row.name, getattr(row, field)) not in known}


def _listed(names: set[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(sorted(names)[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
