"""Which entries a dataset needs under a given model."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..data.pixels import mask_key, pixel_key
from ..data.types import Dataset, Item
from ..model import vae
from ..model.model import Model
from ..settings.cache import CacheSettings
from .store import Store, key_for


@dataclass(frozen=True)
class CacheEntry:
    """An item's keys. `latents`, `starts` and `masks` hold a second one for the mirror image, if there is one."""

    item: Item
    latents: tuple[str, ...]
    texts: tuple[str, ...]
    starts: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()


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
            item = entry.item
            use = (item.repeats, item.batch_size, item.group, item.loss_weight, item.validation)
            dropout = (item.caption_dropout, item.caption_dropout_every)
            digest.update(repr((entry.latents, entry.texts, entry.starts, entry.masks, use, dropout)).encode())
        return digest.hexdigest()

    def describe(self) -> str:
        lines = [f"{len(self.entries)} items in {self.store.folder} ({self.store.size() / 1e6:,.1f} MB)"]
        for kind, count in self.encoded.items():
            imported = f", {self.imported[kind]} imported" if self.settings.import_foreign else ""
            lines.append(f"{kind}: {count} encoded, {self.reused[kind]} reused{imported}")
        return "\n".join([*lines, *self.notes])


def index(model: Model, dataset: Dataset, store: Store, settings: CacheSettings, device: torch.device) -> Cache:
    """Loads no weights. Tiling changes a latent only if the picture is larger than a tile."""
    family, tile = model.family, vae.resolved(model, settings.vae).tile or 0
    pixel_encoder = model.identity(["vae"]), model.arithmetic(["vae"], device, settings.vae.precision)
    text_encoder = model.identity(family.text_roles), model.arithmetic(family.text_roles, device)
    start_encoder = model.identity(family.start_roles) if settings.start_frames else None
    entries = []
    for item in dataset.items:
        flips, pixels, mask = range(1 + item.flip), pixel_key(item), mask_key(item)
        latents = tuple(key_for("latents", pixels, f, pixel_encoder, tile * (max(item.bucket) > tile)) for f in flips)
        texts = tuple(key_for("text", text, text_encoder) for text in item.variants)
        starts = tuple(key_for("start", latent, start_encoder) for latent in latents) if start_encoder else ()
        masks = tuple(key_for("mask", mask, family.name, flip) for flip in flips) if mask else ()
        entries.append(CacheEntry(item, latents, texts, starts, masks))
    return Cache(store, dataset, settings, tuple(entries), key_for("text", "", text_encoder))
