"""Training batches, from the cache alone."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..devices import uploaded
from .encoders import Tensors
from .index import Cache, CacheEntry


@dataclass(frozen=True)
class Batch:
    paths: tuple[Path, ...]
    latents: Tensor
    conditions: tuple[Tensors, ...]
    weights: Tensor
    """Of the loss, [batch, 1, 1, height, width]."""
    class_conditions: tuple[Tensors | None, ...] = ()
    """For output preservation: a row's conditions with the class word's caption, if it has one."""
    dropped: tuple[bool, ...] = ()
    """Whether a row has the empty caption in place of its own."""

    def pinned(self) -> "Batch":
        return self._mapped(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        """Without waiting for the device."""
        return self._mapped(lambda tensor: uploaded(tensor, device))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def row(tensors: Tensors) -> Tensors:
            return {name: change(tensor) for name, tensor in tensors.items()}

        classes = tuple(tensors and row(tensors) for tensors in self.class_conditions)
        conditions = tuple(map(row, self.conditions))
        return Batch(self.paths, change(self.latents), conditions, change(self.weights), classes, self.dropped)


class BatchReader:
    def __init__(self, cache: Cache, *, in_memory: bool = False) -> None:
        self._cache = cache
        self._held: dict[str, Tensors] | None = {} if in_memory else None

    def read(
        self, entries: Sequence[CacheEntry], rng: random.Random, dropout: float = 0.0, epoch: int | None = None
    ) -> Batch:
        """`rng` picks each item's mirror image, captions and dropout. Without an epoch no caption drops."""
        latents = []
        conditions = []
        classes = []
        weights = []
        dropped = []
        for entry in entries:
            item = entry.item
            flip = rng.randrange(len(entry.latents))
            variant, side = rng.randrange(len(item.variants)), flip if entry.empty_texts else 0
            text = entry.texts[side * len(item.variants) + variant]
            luck = rng.random()
            every = item.caption_dropout_every
            rate = dropout if item.caption_dropout is None else item.caption_dropout
            dropped.append(epoch is not None and (luck < rate or (every > 0 and (epoch + 1) % every == 0)))
            if dropped[-1]:
                text = entry.empty_texts[flip] if entry.empty_texts else self._cache.empty_text
            beside = dict(self._entry(entry.latents[flip]))
            latent = beside.pop("latent")
            mask = self._entry(entry.masks[flip])["weights"] if entry.masks else torch.ones(latent.shape[-2:])
            latents.append(latent.float())
            weights.append(mask[None, None] * item.loss_weight)
            beside |= self._entry(entry.starts[flip]) if entry.starts else {}
            beside |= self._entry(entry.sounds[0]) if entry.sounds else {}
            conditions.append(self._entry(text) | beside)
            classes.append(self._class_entry(entry, side, variant, rng) | beside if entry.class_texts else None)
        paths = tuple(entry.item.path for entry in entries)
        return Batch(
            paths, torch.stack(latents), tuple(conditions), torch.stack(weights), tuple(classes), tuple(dropped)
        )

    def _class_entry(self, entry: CacheEntry, side: int, variant: int, rng: random.Random) -> Tensors:
        item = entry.item
        twins = range(variant, len(item.class_variants), len(item.variants))  # One for each class word.
        twin = rng.choice(twins) if len(twins) > 1 else variant
        return self._entry(entry.class_texts[side * len(item.class_variants) + twin])

    def _entry(self, key: str) -> Tensors:
        if self._held is None:
            return self._cache.store.read(key)
        if key not in self._held:
            self._held[key] = self._cache.store.read(key)
        return self._held[key]
