"""Each item's own loss, as a step's event holds it under "losses"."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...cache.batch import Batch
from ...cache.index import CacheEntry

KEY_LENGTH = 8


class ItemLoss(NamedTuple):
    key: str
    """The start of the hash that `dataset.json` knows the item by. A new picture or caption gives a new one."""
    size: str
    """Frames and pixels, roughly. Only items of one size are compared, as the loss depends on it."""
    level: float
    loss: float


class Watched(NamedTuple):
    """A row of a batch, before its loss is known."""

    row: int
    key: str
    size: str
    level: float
    weight: float
    """The mean of its mask, times its loss weight."""

    def with_loss(self, rows: Sequence[float]) -> ItemLoss:
        return ItemLoss(self.key, self.size, round(self.level, 3), float(f"{rows[self.row] / self.weight:.4g}"))


def key_of(entry: CacheEntry) -> str:
    return hashlib.sha256(entry.signature()).hexdigest()[:KEY_LENGTH]


def watched_rows(entries: Sequence[CacheEntry], batch: Batch, levels: Tensor) -> tuple[Watched, ...]:
    """Less the rows that say nothing of a caption: those that dropped it, and regularisation pictures."""
    weights = batch.weights.flatten(1).mean(dim=1).tolist()
    return tuple(
        Watched(row, key_of(entry), _size(entry), level, weight)
        for row, (entry, level, weight) in enumerate(zip(entries, levels.tolist(), weights, strict=True))
        if weight > 0 and not (batch.dropped[row] or entry.item.regularisation)
    )


def _size(entry: CacheEntry) -> str:
    """To the nearest power of two, so that the buckets of one resolution count as one."""
    return f"{2 ** round(math.log2(entry.item.frames))}x{2 ** round(math.log2(math.prod(entry.item.bucket)))}"
