"""The entries that a build still has to make."""

from dataclasses import dataclass

from ..data.types import Item
from ..progress import Progress
from .encoders import Given
from .index import Cache
from .pixels import given_pictures


@dataclass(frozen=True)
class PendingEntry:
    key: str
    item: Item | None
    """None for the empty caption."""
    flipped: bool = False
    text: str = ""
    with_pictures: bool = False
    """Whether the text encoder is shown those that the model is given."""

    @property
    def kind(self) -> str:
        return self.key.partition("/")[0]

    def pictures(self, cache: Cache) -> list[Given]:
        """What the text encoder takes after the caption."""
        if not (self.item and self.with_pictures):
            return []
        return [given_pictures(self.item, self.flipped, cache.settings.start_frames)]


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
        seeing = bool(entry.empty_texts)
        pending += [PendingEntry(key, item, flip, text, seeing) for key, text, flip in entry.prompts() if absent(key)]
        for keys in (entry.latents, entry.starts, entry.masks, entry.sounds):
            pending += [PendingEntry(key, item, flipped=bool(flip)) for flip, key in enumerate(keys) if absent(key)]
    return pending
