"""Filling a cache from what sd-scripts or musubi-tuner left beside the data."""

from collections import Counter

from ..data.types import Item
from ..paths import Roots
from ..progress import Progress
from .encoders import Encoders, ForeignCache, StaleError, Tensors
from .index import Cache
from .pending import PendingEntry


def import_entries(
    encoders: Encoders, cache: Cache, pending: list[PendingEntry], roots: Roots, progress: Progress
) -> tuple[set[str], list[str]]:
    """Returns the keys that were filled, and a note for each file that was passed over."""
    if (reader := encoders.foreign_cache(roots)) is None:
        return set(), [f"No other trainer's cache is known for {encoders.title}."]
    stems = Counter(path.with_suffix("") for path in {item.path for item in cache.dataset.items})
    filled = set[str]()
    notes = dict[str, None]()
    for done, wanted in enumerate(pending):
        progress("Importing", done, len(pending))
        if wanted.item is None:
            continue
        try:
            if (tensors := _read(encoders, reader, wanted, wanted.item)) is None:
                continue
            if wanted.kind != "text" and stems[wanted.item.path.with_suffix("")] > 1:
                raise StaleError("another file has the same name but for its extension, and they share a cache file")
            cache.store.write(wanted.key, tensors)
            filled.add(wanted.key)
        except (StaleError, FloatingPointError) as error:
            why = error if isinstance(error, StaleError) else "its cache file holds NaN or infinite values"
            notes[f"{wanted.item.path.name}: encoded anew, as {why}."] = None
    return filled, [*notes, *([] if filled or notes or not pending else ["Found no other trainer's cache to import."])]


def _read(encoders: Encoders, reader: ForeignCache, wanted: PendingEntry, item: Item) -> Tensors | None:
    shape = encoders.latent_shape(item.frames, item.bucket[1], item.bucket[0])
    if wanted.kind == "latents" and (latent := reader.latent(item, wanted.flipped)) is not None:
        if latent.shape != shape:
            raise StaleError(f"its cached latent is {list(latent.shape)} where this bucket needs {list(shape)}")
        return {"latent": latent}
    if wanted.kind == "text" and (text := reader.text(item, wanted.text)) is not None:
        return _fitting(encoders, text)
    if wanted.kind == "start" and (start := reader.start(item, wanted.flipped)) is not None:
        if start["start_latent"].shape != (shape[0], 1, *shape[2:]):
            raise StaleError("its cached start frame has another size")
        return _fitting(encoders, start)
    return None


def _fitting(encoders: Encoders, tensors: Tensors) -> Tensors:
    for name, width in encoders.condition_widths().items():
        if name in tensors and tensors[name].shape[1:] != (width,):
            raise StaleError(f"its cached {name} are {list(tensors[name].shape)} where this model needs width {width}")
    return tensors
