"""A cache of the LATENTs and CONDITIONINGs that the user's own nodes made."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.sampler_helpers
import safetensors.torch
import torch

from ....core.cache.encoders import Tensors
from ....core.cache.index import Cache, CacheEntry
from ....core.cache.store import Store, key_for
from ....core.data.types import Dataset, Item
from ....core.errors import KilnError
from ....core.settings.cache import CacheSettings
from ....core.settings.dataset import DatasetOptions
from . import conditioning
from .model import StockModel
from .objective import DENOISE_MASK, SOUND


@dataclass(frozen=True)
class GraphCache:
    """It holds its entries in RAM too, as the host does the values they came from, and so can mend its folder."""

    store: Store
    pairs: tuple[tuple[str, str], ...]
    """The keys of each item's latent and conditioning."""
    empty_text: str
    """"" if there is none."""
    entries: dict[str, Tensors]
    batch_size: int
    settings = CacheSettings()

    def write(self) -> int:
        """Returns how many entries were missing."""
        missing = [key for key in self.entries if not self.store.has(key)]
        for key in missing:
            self.store.write(key, self.entries[key])
        return len(missing)

    def for_model(self, stock: StockModel) -> Cache:
        """Only a model can tell what size of picture a latent stands for."""
        stock.check()
        self.write()
        entries = []
        for number, (latent, text) in enumerate(self.pairs, 1):
            channels, frames, height, width = self.entries[latent]["latent"].shape
            if channels != stock.vae.latent_channels or (frames > 1 and not stock.media.video):
                raise KilnError(
                    f"Latent {number} has {channels} channels and {frames} frames, which {stock.name} does not take: "
                    "encode it with that model's VAE."
                )
            size = width * stock.cell, height * stock.cell
            item = Item(Path(f"latent {number}"), latent, size, size, "", ("",), subset="graph")
            item = replace(item, frames=stock.clip_length(frames), batch_size=self.batch_size)
            entries.append(CacheEntry(item, (latent,), (text,)))
        dataset = Dataset(DatasetOptions(self.store.folder), tuple(entry.item for entry in entries))
        return Cache(self.store, dataset, self.settings, tuple(entries), self.empty_text)


def from_graph(
    folder: Path, latents: Sequence[Any], conditionings: Sequence[Any], empty: Any | None, batch_size: int
) -> GraphCache:
    """A LATENT may be a batch. One CONDITIONING serves all items, or there is one for each LATENT or each item."""
    batches = [_items(latent) for latent in latents]
    items = [item for batch in batches for item in batch]
    if not items:
        raise KilnError("Cache from Graph was given no latents: connect at least one.")
    if len(conditionings) == len(items):
        places = list(range(len(items)))
    elif len(conditionings) in (1, len(batches)):
        places = [place % len(conditionings) for place, batch in enumerate(batches) for _ in batch]
    else:
        raise KilnError(
            f"There are {len(items)} latents but {len(conditionings)} conditionings: give one for each, or one for all."
        )
    entries: dict[str, Tensors] = {}

    def added(kind: str, entry: Tensors, source: str) -> str:
        if not all(tensor.isfinite().all() for tensor in entry.values()):
            raise KilnError(f"{source} holds NaN or infinite values: check the node that made it, and its precision.")
        entry = {name: tensor.contiguous() for name, tensor in entry.items()}
        key = key_for(kind, "graph", hashlib.sha256(safetensors.torch.save(entry)).hexdigest())
        entries[key] = entry
        return key

    def text(value: Any, source: str) -> str:
        return added("text", conditioning.to_entry(value, source), source)

    texts = [text(value, f"Conditioning {number}") for number, value in enumerate(conditionings, 1)]
    keys = [added("latents", item, f"Latent {number}") for number, item in enumerate(items, 1)]
    pairs = tuple((key, texts[place]) for key, place in zip(keys, places, strict=True))
    return GraphCache(Store(folder), pairs, text(empty, "The empty conditioning") if empty else "", entries, batch_size)


def _items(latent: dict[str, Any]) -> list[Tensors]:
    samples, mask = latent["samples"], latent.get("noise_mask")
    picture, *sound = samples.unbind() if samples.is_nested else [samples]
    if picture.ndim not in (4, 5) or len(sound) > 1:
        raise KilnError(f"A latent of shape {list(picture.shape)} is no picture or clip: encode one with VAE Encode.")
    parts = {"latent": picture, **({SOUND: sound[0]} if sound else {})}
    if mask is not None:
        mask = mask.unbind()[0] if mask.is_nested else mask
        parts[DENOISE_MASK] = comfy.sampler_helpers.prepare_mask(mask, picture.shape, torch.device("cpu"))
    if picture.ndim == 4:
        parts = {name: part if name == SOUND else part.unsqueeze(2) for name, part in parts.items()}
    return [{name: part[row].to("cpu", copy=True) for name, part in parts.items()} for row in range(len(picture))]
