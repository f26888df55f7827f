import random
from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from framekiln.core.data.batches import plan_batches, steps_per_epoch
from framekiln.core.data.types import Item


def item(side=64, frames=1, repeats=1, group=0):
    return Item(Path(), "", (side, side), (side, side), "", ("",), 0, frames, repeats, group + 1, group)


ITEMS = st.builds(item, st.sampled_from([32, 64]), st.sampled_from([1, 5]), st.integers(1, 4), st.integers(0, 2))


@given(st.lists(ITEMS, max_size=20), st.integers(), st.integers(0, 9))
def test_an_epoch_holds_every_repeat_in_batches_of_one_shape(items, seed, epoch):
    batches = plan_batches(items, seed, epoch)
    assert Counter(index for batch in batches for index in batch) == dict(enumerate(each.repeats for each in items))
    assert len(batches) == steps_per_epoch(items)
    short = []
    for batch in batches:
        [shape] = {(items[index].group, items[index].bucket, items[index].frames) for index in batch}
        assert len(batch) <= items[batch[0]].batch_size
        short += [shape] * (len(batch) < items[batch[0]].batch_size)
    assert len(short) == len(set(short))


def test_the_order_depends_on_seed_and_epoch_alone():
    items = [item(group=1) for _ in range(21)]
    plans = [plan_batches(items, seed, epoch) for seed, epoch in ((0, 0), (0, 1), (1, 0), (0, 0))]
    assert plans[0] == plans[3]
    assert len({frozenset(map(frozenset, plan)) for plan in plans}) == 3


@given(st.lists(ITEMS, max_size=20), st.integers(), st.integers(0, 9))
def test_the_order_is_the_one_that_saved_runs_were_started_with(items, seed, epoch):
    """Each group's samples, then all batches, sorted by Python's own random numbers."""
    draw, groups, batches = random.Random(f"{seed}:{epoch}").random, {}, []
    for index, each in enumerate(items):
        groups.setdefault((each.group, each.bucket, each.frames), []).extend([index] * each.repeats)
    for samples in groups.values():
        samples.sort(key=lambda _: draw())
        size = items[samples[0]].batch_size
        batches += [samples[start : start + size] for start in range(0, len(samples), size)]
    assert plan_batches(items, seed, epoch) == sorted(batches, key=lambda _: draw())
