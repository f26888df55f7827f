"""Training batches, from the cache alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from .encoders import Tensors
from .index import Cache, CacheEntry


@dataclass(frozen=True)
class Batch:
    paths: tuple[Path, ...]
    latents: Tensor
    conditions: tuple[Tensors, ...]
    weights: Tensor
    """Of the loss, [batch, 1, 1, height, width]."""

    def pinned(self) -> "Batch":
        conditions = tuple({name: tensor.pin_memory() for name, tensor in row.items()} for row in self.conditions)
        return replace(
            self, latents=self.latents.pin_memory(), weights=self.weights.pin_memory(), conditions=conditions
        )

    def to(self, device: torch.device) -> "Batch":
        """The copies overlap with computation if the batch is pinned."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_pinned())

        conditions = tuple({name: moved(tensor) for name, tensor in row.items()} for row in self.conditions)
        return replace(self, latents=moved(self.latents), weights=moved(self.weights), conditions=conditions)


class BatchReader:
    def __init__(self, cache: Cache, *, in_memory: bool = False) -> None:
        self._cache = cache
        self._held: dict[str, Tensors] | None = {} if in_memory else None

    def read(
        self, entries: Sequence[CacheEntry], rng: random.Random, dropout: float = 0.0, epoch: int | None = None
    ) -> Batch:
        """`rng` picks each item's mirror image, caption variant and dropout. Without an epoch no caption drops."""
        latents = []
        conditions = []
        weights = []
        for entry in entries:
            item = entry.item
            flip = rng.randrange(len(entry.latents))
            text = rng.choice(entry.texts)
            luck = rng.random()
            if epoch is not None:
                every = item.caption_dropout_every
                rate = dropout if item.caption_dropout is None else item.caption_dropout
                text = self._cache.empty_text if luck < rate or (every and (epoch + 1) % every == 0) else text
            beside = dict(self._entry(entry.latents[flip]))
            latent = beside.pop("latent")
            mask = self._entry(entry.masks[flip])["weights"] if entry.masks else torch.ones(latent.shape[-2:])
            latents.append(latent.float())
            weights.append(mask[None, None] * item.loss_weight)
            start = self._entry(entry.starts[flip]) if entry.starts else {}
            conditions.append(self._entry(text) | beside | start)
        paths = tuple(entry.item.path for entry in entries)
        return Batch(paths, torch.stack(latents), tuple(conditions), torch.stack(weights))

    def _entry(self, key: str) -> Tensors:
        if self._held is None:
            return self._cache.store.read(key)
        if key not in self._held:
            self._held[key] = self._cache.store.read(key)
        return self._held[key]
