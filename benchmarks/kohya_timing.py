"""Seconds for a step: with a few blocks on any device, and at full depth on a GPU that is held to the job's card."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from harness import DEVICE, interleaved, synchronize
from kohya_jobs import GIB, Job
from kohya_keeping import keeping, thinned
from kohya_peers import Setting
from kohya_steps import Side, free_memory, ours, theirs
from torch._dynamo.utils import counters

from framekiln.core.accel.kept_outputs import Keep

_FEW_BLOCKS = 4
_WARM_UP = 1
_ROUNDS = 3
_CONTEXT_BYTES = GIB // 2
"""Of a card, outside PyTorch's allocator."""


def with_few_blocks(job: Job, setting: Setting, levels: Sequence[Keep]) -> dict[str, Any]:
    """The peer's setting and our levels are those that fit the card at full depth."""
    job = replace(job, depth=_FEW_BLOCKS, size=job.size if DEVICE.type == "cuda" else job.cpu_size)
    with (
        keeping(thinned(levels, job.depth)),
        ours(job, DEVICE, self_timed=True) as our_side,
        theirs(job, DEVICE, setting) as their_side,
    ):
        seconds = interleaved({"ours": our_side.step, "theirs": their_side.step}, _ROUNDS, _WARM_UP)
    return {
        "speedup": seconds["theirs"] / seconds["ours"],
        "seconds": seconds,
        "their_setting": str(setting),
        "blocks": job.depth,
        "size": job.size._asdict(),
        **our_side.facts(),
    }


def at_full_depth(job: Job, *, compiled: bool) -> dict[str, Any]:
    """One side at a time, as each needs the card."""
    with _held_to(job.card_gb * GIB - _CONTEXT_BYTES):
        our_run = _timed(ours(job, DEVICE, compiled=compiled, self_timed=True))
        assert our_run["fits"], our_run
        their_runs = {}
        for setting in job.peer.compiled_settings if compiled else job.peer.settings:
            free_memory()
            their_runs[str(setting)] = _timed(theirs(job, DEVICE, setting, compiled=compiled))
    best = min((name for name, run in their_runs.items() if run["fits"]), key=lambda name: their_runs[name]["seconds"])
    speedup = their_runs[best]["seconds"] / our_run["seconds"]
    return {"speedup": speedup, "their_setting": best, "ours": our_run, "theirs": their_runs}


def _timed(opening: AbstractContextManager[Side]) -> dict[str, Any]:
    torch.compiler.reset()  # Or one side's graphs would count against the next one's limit.
    counters.clear()
    started = time.perf_counter()
    try:
        with opening as side:
            for _ in range(_WARM_UP):
                side.step()
            set_up = time.perf_counter() - started
            torch.cuda.reset_peak_memory_stats()
            rounds = [_seconds(side) for _ in range(_ROUNDS)]
            peak = torch.cuda.max_memory_allocated()
    except torch.OutOfMemoryError:
        return {"fits": False}
    figures: dict[str, Any] = {"seconds": statistics.median(rounds), "rounds": rounds, "set_up_seconds": set_up}
    if compiler := counters["stats"] + Counter(graph_breaks=counters["graph_break"].total()):
        figures["compiler"] = dict(compiler)  # A block that breaks its graph may run eagerly, and in silence.
    return {"fits": True, "peak_gib": peak / GIB, **figures, **side.facts()}


def _seconds(side: Side) -> float:
    synchronize()
    started = time.perf_counter()
    side.step()
    synchronize()
    return time.perf_counter() - started


@contextmanager
def _held_to(limit: int) -> Iterator[None]:
    """Beyond the limit the allocator raises, as on a card of that size."""
    free_memory()
    free, total = torch.cuda.mem_get_info()
    if free < limit:
        raise SystemExit(f"This job needs {limit / GIB:.1f} GiB of the GPU, but {free / GIB:.1f} are free.")
    torch.cuda.set_per_process_memory_fraction(limit / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
