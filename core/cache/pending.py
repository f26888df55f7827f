"""The entries that a build still has to make."""

from dataclasses import dataclass

from ..data.types import Item
from ..progress import Progress
from .index import Cache


@dataclass(frozen=True)
class PendingEntry:
    key: str
    item: Item | None
    """None for the empty caption."""
    flipped: bool = False
    text: str = ""

    @property
    def kind(self) -> str:
        return self.key.partition("/")[0]


def missing(cache: Cache, progress: Progress) -> list[PendingEntry]:
    """One per absent or damaged entry, however many items share it."""
    pending = [] if cache.store.has(cache.empty_text) else [PendingEntry(cache.empty_text, None)]
    seen = {cache.empty_text}

    def absent(key: str) -> bool:
        new = key not in seen
        seen.add(key)
        return new and not cache.store.has(key)

    for done, entry in enumerate(cache.entries):
        if done % 256 == 0:
            progress("Checking the cache", done, len(cache.entries))
        item = entry.item
        pending += [
            PendingEntry(key, item, text=text)
            for key, text in zip(entry.texts, item.variants, strict=True)
            if absent(key)
        ]
        for keys in (entry.latents, entry.starts, entry.masks):
            pending += [PendingEntry(key, item, flipped=bool(flip)) for flip, key in enumerate(keys) if absent(key)]
    return pending
