"""Filling a cache from what sd-scripts or musubi-tuner left beside the data."""

from collections import Counter

from ..data.types import Item
from ..model.base import ForeignCache, StaleError, Tensors
from ..model.model import Model
from ..paths import Roots
from ..progress import Progress
from .encoding import compact
from .index import Cache
from .pending import PendingEntry


def import_entries(
    model: Model, cache: Cache, jobs: list[PendingEntry], roots: Roots, progress: Progress
) -> tuple[set[str], list[str]]:
    """Returns the keys that were filled, and a note for each file that was passed over."""
    if model.family.foreign_cache is None:
        return set(), [f"No other trainer's cache is known for {model.family.title}."]
    reader = model.family.foreign_cache(roots, {name: folder.tokenizer for name, folder in model.tokenizers.items()})
    stems = Counter(path.with_suffix("") for path in {item.path for item in cache.dataset.items})
    filled, notes = set[str](), dict[str, None]()
    for done, job in enumerate(jobs):
        progress("Importing", done, len(jobs))
        if job.item is None:
            continue
        try:
            if (tensors := _read(model, reader, job, job.item)) is None:
                continue
            if job.kind != "text" and stems[job.item.path.with_suffix("")] > 1:
                raise StaleError("another file has the same name but for its extension, and they share a cache file")
            cache.store.write(job.key, tensors)
            filled.add(job.key)
        except (StaleError, FloatingPointError) as error:
            why = error if isinstance(error, StaleError) else "its cache file holds NaN or infinite values"
            notes[f"{job.item.path.name}: encoded anew, as {why}."] = None
    return filled, [*notes, *([] if filled or notes or not jobs else ["Found no other trainer's cache to import."])]


def _read(model: Model, reader: ForeignCache, job: PendingEntry, item: Item) -> Tensors | None:
    shape = model.family.latent_shape(model.spec("vae"), item.frames, item.bucket[1], item.bucket[0])
    if job.kind == "latents" and (latent := reader.latent(item, job.flipped)) is not None:
        if latent.shape != shape:
            raise StaleError(f"its cached latent is {list(latent.shape)} where this bucket needs {list(shape)}")
        return {"latent": latent}
    if job.kind == "text" and (text := reader.text(item, job.text)) is not None:
        return _fitting(model, compact(text))
    if job.kind == "start" and (start := reader.start(item, job.flipped)) is not None:
        if start["start_latent"].shape != (shape[0], 1, *shape[2:]):
            raise StaleError("its cached start frame has another size")
        return _fitting(model, start)
    return None


def _fitting(model: Model, tensors: Tensors) -> Tensors:
    for name, width in model.family.condition_widths(model.specs).items():
        if name in tensors and tensors[name].shape[1:] != (width,):
            raise StaleError(f"its cached {name} are {list(tensors[name].shape)} where this model needs width {width}")
    return tensors
