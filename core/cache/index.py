"""Which entries a dataset needs under a given model."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..data.pixels import mask_key, pixel_key
from ..data.types import Dataset, Item
from ..settings.cache import CacheSettings
from .encoders import Encoders
from .store import Store, key_for


@dataclass(frozen=True)
class CacheEntry:
    """An item's keys. `latents`, `starts` and `masks` hold a second one for the mirror image, if there is one."""

    item: Item
    latents: tuple[str, ...]
    texts: tuple[str, ...]
    starts: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()

    def signature(self) -> bytes:
        """All that training sees of the item. Stored runs depend on these bytes."""
        item = self.item
        use = (item.repeats, item.batch_size, item.group, item.loss_weight, item.validation)
        dropout = (item.caption_dropout, item.caption_dropout_every)
        return repr((self.latents, self.texts, self.starts, self.masks, use, dropout)).encode()


@dataclass(frozen=True)
class Cache:
    store: Store
    dataset: Dataset
    settings: CacheSettings
    entries: tuple[CacheEntry, ...]
    empty_text: str
    """The key of the empty caption, which caption dropout trains on."""
    encoded: dict[str, int] = field(default_factory=dict)
    imported: dict[str, int] = field(default_factory=dict)
    reused: dict[str, int] = field(default_factory=dict)
    """Counts of dataset items, under "latents" and "text"."""
    notes: tuple[str, ...] = ()

    def needed(self) -> Iterator[str]:
        yield self.empty_text
        for entry in self.entries:
            yield from (*entry.latents, *entry.texts, *entry.starts, *entry.masks)

    @cached_property
    def digest(self) -> str:
        """Covers what training sees of the data, and in what order."""
        digest = hashlib.sha256()
        for entry in self.entries:
            digest.update(entry.signature())
        return digest.hexdigest()

    def describe(self) -> str:
        lines = [f"{len(self.entries)} items in {self.store.folder} ({self.store.size() / 1e6:,.1f} MB)"]
        for kind, count in self.encoded.items():
            imported = f", {self.imported[kind]} imported" if self.settings.import_foreign else ""
            lines.append(f"{kind}: {count} encoded, {self.reused[kind]} reused{imported}")
        return "\n".join([*lines, *self.notes])


def index(encoders: Encoders, dataset: Dataset, store: Store, settings: CacheSettings) -> Cache:
    """Loads no weights."""
    identities = {kind: encoders.identity(kind) for kind in settings.kinds}
    entries = tuple(_entry(item, identities, encoders.tile) for item in dataset.items)
    return Cache(store, dataset, settings, entries, key_for("text", "", identities["text"]))


def _entry(item: Item, identities: dict[str, object], tile: int) -> CacheEntry:
    flips = range(2 if item.flip else 1)
    pixels = pixel_key(item)
    tiling = tile if max(item.bucket) > tile else 0  # Tiling changes only the latent of a picture larger than a tile.
    latents = tuple(key_for("latents", pixels, flip, identities["latents"], tiling) for flip in flips)
    entry = CacheEntry(item, latents, tuple(key_for("text", text, identities["text"]) for text in item.variants))
    if "start" in identities:
        entry = replace(entry, starts=tuple(key_for("start", latent, identities["start"]) for latent in latents))
    if mask := mask_key(item):
        entry = replace(entry, masks=tuple(key_for("mask", mask, identities["mask"], flip) for flip in flips))
    return entry
