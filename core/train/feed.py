"""The batch for any position in a run. It follows from the seed and the position alone, so a resume needs no
saved random state."""

import random
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..cache.batch import Batch, BatchReader
from ..cache.index import Cache
from ..data.batches import plan_batches, steps_per_epoch
from ..errors import KilnError
from .settings import TrainSettings


@dataclass(frozen=True)
class Draw:
    batch: Batch
    generator: torch.Generator
    """For this batch's noise and noise levels."""
    epoch: int


class Feed:
    def __init__(self, cache: Cache, settings: TrainSettings, device: torch.device) -> None:
        self._settings = settings
        self._reader = BatchReader(cache, in_memory=settings.cache_in_memory)
        self.training = [entry for entry in cache.entries if not entry.item.validation]
        self.held_out = [entry for entry in cache.entries if entry.item.validation]
        if not self.training:
            raise KilnError(f"Every item of {cache.dataset.options.source} is held out: lower the validation split.")
        self.pinned = settings.pin_memory and device.type == "cuda"
        self.batches_per_epoch = steps_per_epoch([entry.item for entry in self.training])
        self._plan: tuple[int, list[list[int]]] = (-1, [])
        self._lock = threading.Lock()

    def draw(self, position: int) -> Draw:
        """`position` counts batches from the start of the run."""
        epoch, place = divmod(position, self.batches_per_epoch)
        with self._lock:
            if self._plan[0] != epoch:
                self._plan = epoch, plan_batches([entry.item for entry in self.training], self._settings.seed, epoch)
            entries = [self.training[index] for index in self._plan[1][place]]
        rng = random.Random(f"{self._settings.seed} batch {position}")
        batch = self._reader.read(entries, rng, self._settings.caption_dropout, epoch)
        return Draw(batch.pinned() if self.pinned else batch, _generator(rng), epoch)

    def validation(self) -> Iterator[Draw]:
        """The same captions and noise every time, so that losses compare."""
        for place, entry in enumerate(self.held_out):
            rng = random.Random(f"validation {place}")
            yield Draw(self._reader.read([entry], rng), _generator(rng), 0)


def _generator(rng: random.Random) -> torch.Generator:
    return torch.Generator().manual_seed(rng.getrandbits(63))
