"""The order in which items are trained on."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from .types import Item

T = TypeVar("T")


def plan_batches(items: Sequence[Item], seed: int, epoch: int) -> list[list[int]]:
    """One epoch's batches, as indices into `items`. Each holds one shape of one group; short ones are kept."""
    rng = random.Random(f"{seed}:{epoch}")
    batches = []
    for indices in _batchable(items):
        size = items[indices[0]].batch_size
        samples = shuffled([index for index in indices for _ in range(items[index].repeats)], rng)
        batches += [samples[start : start + size] for start in range(0, len(samples), size)]
    return shuffled(batches, rng)


def steps_per_epoch(items: Sequence[Item]) -> int:
    return sum(
        -(-sum(items[index].repeats for index in indices) // items[indices[0]].batch_size)
        for indices in _batchable(items)
    )


def shuffled(values: list[T], rng: random.Random) -> list[T]:
    """Uses `random()` alone, the one method whose sequence Python promises to keep between versions."""
    draw = rng.random
    return sorted(values, key=lambda _: draw())


def _batchable(items: Sequence[Item]) -> list[list[int]]:
    members = defaultdict(list)
    for index, item in enumerate(items):
        members[item.group, item.bucket, item.frames, item.batch_size].append(index)
    return list(members.values())
