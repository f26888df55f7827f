"""The order in which items are trained on."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from .types import Item

T = TypeVar("T")


class Batches(Sequence[list[int]]):
    """An epoch's batches as spans of one array. A list for each would take seconds to build for a long epoch."""

    def __init__(self, samples: np.ndarray, spans: np.ndarray) -> None:
        self._samples = samples
        self._spans = spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return list(Batches(self._samples, self._spans[place]))
        start, end = self._spans[place]
        return self._samples[start:end].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def plan_batches(items: Sequence[Item], seed: int, epoch: int) -> Sequence[list[int]]:
    """One epoch's batches, as indices into `items`. Each holds one shape of one group; short ones are kept."""
    draw = _numpy_twin(random.Random(f"{seed}:{epoch}")).random_sample
    samples = np.empty(sum(item.repeats for item in items), np.int32)
    edges = [np.zeros(1, np.int32)]
    start = 0
    for indices in _batchable(items):
        size = items[indices[0]].batch_size
        repeated = np.repeat(indices, [items[index].repeats for index in indices])
        end = start + len(repeated)
        samples[start:end] = repeated[draw(len(repeated)).argsort(kind="stable")]
        edges.append(np.arange(start + size, end + size, size, np.int32).clip(max=end))
        start = end
    cuts = np.concatenate(edges)
    spans = np.column_stack((cuts[:-1], cuts[1:]))
    return Batches(samples, spans[draw(len(spans)).argsort(kind="stable")])


def steps_per_epoch(items: Sequence[Item]) -> int:
    return sum(
        -(-sum(items[index].repeats for index in indices) // items[indices[0]].batch_size)
        for indices in _batchable(items)
    )


def shuffled(values: list[T], rng: random.Random) -> list[T]:
    """Uses `random()` alone, the one method whose sequence Python promises to keep between versions."""
    draw = rng.random
    return sorted(values, key=lambda _: draw())


def _numpy_twin(rng: random.Random) -> np.random.RandomState:
    """Draws in bulk the very numbers that `rng.random()` would: both are the Mersenne Twister, and both are frozen."""
    *words, position = rng.getstate()[1]
    twin = np.random.RandomState()
    twin.set_state(("MT19937", np.array(words, np.uint32), position))
    return twin


def _batchable(items: Sequence[Item]) -> list[list[int]]:
    members = defaultdict(list)
    for index, item in enumerate(items):
        members[item.group, item.bucket, item.frames, item.batch_size].append(index)
    return list(members.values())
