"""Exact fast paths that are timed against the plain ones, on the card and the batch at hand."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .errors import brief
from .report import Report

_ENOUGH_SECONDS = 1.5
_MOST_REPEATS = 5


@dataclass(eq=False)
class FastPath:
    """The code behind it reads `on` at each call."""

    name: str
    how: str
    report: Report
    on: bool = True
    possible: bool = True
    """False once it has failed or lost."""
    idle: bool = False
    """Whether the latest pass gave it nothing to do, so that timing it says nothing."""
    failed_in_pass: bool = False
    """Then a recomputation differs from the forward pass that it repeats."""

    def __post_init__(self) -> None:
        self.report.engaged[self.name] = self.how

    @contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.on = self.on, False
        try:
            yield
        finally:
            self.on = before and self.possible

    def turn_off(self, why: str) -> None:
        self.on = self.possible = False
        self.report.engaged.pop(self.name, None)
        self.report.not_engaged[self.name] = why


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of a few calls, after one to warm up. Slow work is timed once."""
    times: list[float] = []
    while len(times) <= _MOST_REPEATS and sum(times[1:]) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])


def settle(undecided: Sequence[FastPath], work: Callable[[], object], device: torch.device) -> dict[str, bool]:
    """Turns each path on in turn, and leaves it on unless `work` got slower. Returns the choices."""
    for path in undecided:
        path.on = False
    plain = seconds(work, device) if undecided else 0.0
    chosen = {}
    for path in undecided:
        path.on = path.possible
        fast = seconds(work, device) if path.on else plain
        if not path.possible:  # What made it fail may be mended before the run goes on.
            continue
        timed = f"a pass took {fast:.3g} s with it and {plain:.3g} s without"
        if fast > plain and not path.idle:
            path.turn_off(timed)
        elif not path.idle:
            path.report.engaged[path.name] = f"{path.how}; {timed}"
            plain = fast
        chosen[path.name] = path.on
    return chosen


def give_up_one(paths: Sequence[FastPath], error: RuntimeError) -> bool:
    """After a pass has failed: turns off the last path that may be to blame. False if there is none."""
    for path in paths:
        if path.failed_in_pass:
            path.failed_in_pass = False
            return True
    for path in reversed(paths):
        if path.on:
            path.turn_off(f"a pass failed with it ({brief(error)})")
            return True
    return False
