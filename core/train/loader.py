"""The batch for any position in a run. It follows from the seed and the position alone, so a resume needs no
saved random state."""

import math
import random
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..cache.batch import Batch, BatchReader
from ..cache.index import Cache, CacheEntry
from ..data.batches import plan_batches, steps_per_epoch
from ..errors import KilnError
from ..host import current_host
from ..settings.dataset import MediaSpec
from ..settings.train import TrainSettings
from .objective import Noise, draw_noise
from .run.item_losses import Watched, watched_rows


@dataclass(frozen=True)
class SeededBatch:
    batch: Batch
    seed: int
    epoch: int
    tokens: int
    """Per frame."""
    noise: Noise | None = None
    """If it was drawn ahead of the step."""
    watched: tuple[Watched, ...] = ()
    """The rows whose own loss is logged."""

    def generator(self) -> torch.Generator:
        """For this batch's noise and noise levels."""
        return torch.Generator().manual_seed(self.seed)


class BatchLoader:
    def __init__(self, cache: Cache, settings: TrainSettings, media: MediaSpec, device: torch.device) -> None:
        self.cache = cache
        self._settings = settings
        self._media = media
        self._reader = BatchReader(cache, in_memory=settings.cache_in_memory)
        self.training = [entry for entry in cache.entries if not entry.item.validation]
        self.held_out = [entry for entry in cache.entries if entry.item.validation]
        if not self.training:
            raise KilnError(f"Every item of {cache.dataset.options.source} is held out: lower the validation split.")
        self.pinned = settings.pin_memory and device.type == "cuda" and current_host().pins
        self.batches_per_epoch = steps_per_epoch([entry.item for entry in self.training])
        self._plan: tuple[int, Sequence[list[int]]] = (-1, [])
        self._lock = threading.Lock()

    def draw(self, position: int) -> SeededBatch:
        """`position` counts batches from the start of the run. The noise is drawn here, off the step's thread."""
        epoch, place = divmod(position, self.batches_per_epoch)
        with self._lock:
            if self._plan[0] != epoch:
                self._plan = epoch, plan_batches([entry.item for entry in self.training], self._settings.seed, epoch)
            entries = [self.training[index] for index in self._plan[1][place]]
        rng = random.Random(f"{self._settings.seed} batch {position}")
        batch = self._reader.read(entries, rng, self._settings.caption_dropout, epoch)
        draw = self._seeded(batch.pinned() if self.pinned else batch, rng, epoch)
        noise = draw_noise(batch, self._settings, draw.generator(), draw.tokens)
        noise = noise._replace(values=noise.values.pin_memory()) if self.pinned else noise
        return replace(draw, noise=noise, watched=watched_rows(entries, batch, noise.levels))

    def largest(self) -> Iterator[SeededBatch]:
        """A batch as large as the largest of an epoch, unless all items have one shape."""
        if len(batches := self.batch_per_shape()) > 1:
            rng = random.Random("largest")
            yield self._seeded(self._reader.read(batches[0], rng), rng)

    def batch_per_shape(self) -> list[list[CacheEntry]]:
        """As full as an epoch's can be, largest first."""
        samples: Counter[tuple[object, ...]] = Counter()
        examples = {}
        for entry in self.training:
            item = entry.item
            samples[shape := (item.group, item.bucket, item.frames, item.batch_size)] += item.repeats
            examples[shape] = entry
        batches = [[entry] * min(entry.item.batch_size, samples[shape]) for shape, entry in examples.items()]
        return sorted(batches, key=lambda rows: -len(rows) * self._size(rows[0]))

    def smallest(self) -> Batch:
        """One item."""
        return self._reader.read([min(self.training, key=self._size)], random.Random("smallest"))

    def _size(self, entry: CacheEntry) -> int:
        """A still takes as much room as the frames that share a latent frame."""
        return (entry.item.frames + self._media.frame_step - 1) * math.prod(entry.item.bucket)

    def validation(self, share: tuple[int, int] = (0, 1)) -> Iterator[SeededBatch]:
        """The same captions and noise every time, so that losses compare. `share` is (rank, ranks)."""
        for place, entry in list(enumerate(self.held_out))[share[0] :: share[1]]:
            rng = random.Random(f"validation {place}")
            yield self._seeded(self._reader.read([entry], rng), rng)

    def with_and_without_caption(self, entry: CacheEntry, rows: int, seed: str) -> Iterator[SeededBatch]:
        """Two batches of one item that differ in nothing else."""
        for dropout in (0.0, 1.0):
            item, rng = replace(entry.item, caption_dropout=dropout, caption_dropout_every=0), random.Random(seed)
            yield self._seeded(self._reader.read([replace(entry, item=item)] * rows, rng, epoch=0), rng)

    def _seeded(self, batch: Batch, rng: random.Random, epoch: int = 0) -> SeededBatch:
        tokens = math.prod(side // self._media.patch for side in batch.latents.shape[-2:])
        return SeededBatch(batch, rng.getrandbits(63), epoch, tokens)
