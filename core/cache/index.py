"""Which entries a dataset needs under a given model."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..data.pixels import mask_key, pixel_key, reference_items
from ..data.sound import sound_key
from ..data.types import Dataset, Item
from ..settings.cache import CacheSettings
from ..settings.dataset import MediaSpec
from .encoders import Encoders
from .store import Store, key_for
from .tiles import remembered_tile, tile_file


@dataclass(frozen=True)
class CacheEntry:
    """An item's keys. `latents`, `starts` and `masks` hold a second one for the mirror image, if there is one."""

    item: Item
    latents: tuple[str, ...]
    texts: tuple[str, ...]
    """One for each variant. If the text encoder sees pictures, the mirror image's follow."""
    starts: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    sounds: tuple[str, ...] = ()
    class_texts: tuple[str, ...] = ()
    """As `texts`, with all the variants for each class word in turn."""
    empty_texts: tuple[str, ...] = ()
    """Only if the text encoder sees pictures. As `latents`."""

    def prompts(self) -> Iterator[tuple[str, str, bool]]:
        """Each text entry's key and caption, and whether it goes with the mirror image."""
        item = self.item
        kinds = (self.texts, item.variants), (self.class_texts, item.class_variants), (self.empty_texts, ("",))
        for keys, captions in kinds:
            for place, key in enumerate(keys):
                yield key, captions[place % len(captions)], place >= len(captions)

    def signature(self) -> bytes:
        """All that training sees of the item. Stored runs depend on these bytes."""
        item = self.item
        use = (item.repeats, item.batch_size, item.group, item.loss_weight, item.validation)
        dropout = (item.caption_dropout, item.caption_dropout_every)
        others = filter(None, (self.sounds, self.class_texts))
        return repr((self.latents, self.texts, self.starts, self.masks, use, dropout, *others)).encode()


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
    tile: int = 0
    """The VAE tile that its keys name."""
    tile_file: Path | None = None
    """Where a tile is kept that had to be smaller than the one asked for."""

    def needed(self) -> Iterator[str]:
        yield self.empty_text
        for entry in self.entries:
            yield from (*entry.latents, *entry.starts, *entry.masks, *entry.sounds)
            yield from (key for key, _, _ in entry.prompts())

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
        return "\n".join([*self.notes, *lines])


def index(encoders: Encoders, dataset: Dataset, store: Store, settings: CacheSettings) -> Cache:
    """Loads no weights."""
    identity = functools.cache(encoders.identity)
    media = encoders.media

    def entries(tile: int) -> tuple[CacheEntry, ...]:
        return tuple(_entry(item, identity, media, tile, settings.start_frames) for item in dataset.items)

    asked = entries(encoders.tile)
    file = tile_file(store.folder, (key for entry in asked for key in entry.latents))
    empty_text = key_for("text", "", identity("text"))
    cache = Cache(store, dataset, settings, asked, empty_text, tile=encoders.tile, tile_file=file)
    if not (tile := remembered_tile(file)):
        return cache
    note = (
        f"Latents are encoded in VAE tiles of {tile} px to fit the memory, which changes their values slightly. "
        f"Later builds keep that tile, so that runs can resume: to try the one asked for again, delete {file}."
    )
    return replace(cache, entries=entries(tile), tile=tile, notes=(note,))


def _entry(item: Item, identity: Callable[[str], object], media: MediaSpec, tile: int, start: bool) -> CacheEntry:
    flips = range(2 if item.flip else 1)
    pixels = pixel_key(item)
    tiling = tile if max(item.bucket) > tile else 0  # Tiling changes only the latent of a picture larger than a tile.
    latents = tuple(key_for("latents", pixels, flip, identity("latents"), tiling) for flip in flips)

    given = [*["start"] * start, *["references"] * bool(item.references)]
    seen = any(name in media.seen_by_text for name in given)
    references = [pixel_key(reference) for reference in reference_items(item)]
    starts = tuple(key_for("start", latent, *map(identity, given), *references) for latent in latents if given)
    views = [[key] for key in starts] if seen else [[]]

    def texts(captions: Sequence[str]) -> tuple[str, ...]:
        return tuple(key_for("text", caption, identity("text"), *view) for view in views for caption in captions)

    mask = mask_key(item)
    sound = media.sound_rate and sound_key(item, media.fps)
    return CacheEntry(
        item,
        latents,
        texts(item.variants),
        starts=() if seen else starts,
        masks=tuple(key_for("mask", mask, identity("mask"), flip) for flip in flips if mask),
        sounds=(key_for("sound", sound, identity("sound")),) if sound else (),
        class_texts=texts(item.class_variants),
        empty_texts=texts([""]) if seen else (),
    )
