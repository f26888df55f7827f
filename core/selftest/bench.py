"""What every check works with: running a path, timing it, and holding it to a reference."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..accel.hardware import Hardware
from ..devices import pick_dtype
from ..progress import Progress
from ..report import Report

Value = TypeVar("Value")
Work = Callable[[], Sequence[Tensor]]
Setup = AbstractContextManager[Work]
"""Readies a path, gives its work, and clears up."""

_TIMED_SECONDS = 0.25
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30
_TIMES_THE_PLAIN_ERROR = 3
"""An exact path rounds in another order than the plain one, and no worse."""
_MOST_PLAIN_ERROR = 0.15
_LEAST_TOLERANCE = {"cpu": 1e-4}
_LEAST_GPU_TOLERANCE = 3e-3
"""A GPU may round the inputs of fp32 products to 10 bits."""


class CannotRunError(Exception):
    """The check does not apply to this machine. The message says why."""


class FaultError(Exception):
    """The check ran, and found something wrong."""


class Measured(NamedTuple):
    first: list[Tensor]
    later: list[Tensor]
    """A path may try itself out on the first call, and reuse things from the second on."""
    seconds: float
    peak_bytes: int | None


@dataclass
class Bench:
    hardware: Hardware
    progress: Progress
    """For work within a check. It only lets a cancel through."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Of the check that is running."""
    _known: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def dtype(self) -> torch.dtype:
        """As `auto` gives it to a diffusion model."""
        return pick_dtype("auto", self.device, fp16_safe=True)

    def size(self, gpu: Value, cpu: Value) -> Value:
        return cpu if self.device.type == "cpu" else gpu

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """For what several checks share. It must hold nothing on the device."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def normal(self, *shape: int, seed: int = 0) -> Tensor:
        """On the CPU, and exact in every 16-bit type, so that all paths get the same values."""
        values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
        return values.mul_(32).round_().div_(32).clamp_(-4, 4)

    def result(self, setup: Setup) -> list[Tensor]:
        with setup as work:
            self.progress("", 0, 1)
            return _kept(work())

    def measure(self, setup: Setup) -> Measured:
        """The median time after two calls, and the most memory that a call takes beyond what stays."""
        with setup as work:
            self.progress("", 0, 1)
            first = _kept(work())
            if counted := self.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.device)
                before = torch.cuda.memory_allocated(self.device)
            later = _kept(work())
            peak = torch.cuda.max_memory_allocated(self.device) - before if counted else None
            times: list[float] = []
            most = self.size(_MOST_ROUNDS, _FEWEST_ROUNDS)
            while len(times) < _FEWEST_ROUNDS or (len(times) < most and sum(times) < _TIMED_SECONDS):
                times.append(self._seconds(work))
        return Measured(first, later, statistics.median(times), peak)

    def _seconds(self, work: Work) -> float:
        self.progress("", 0, 1)
        self._wait()
        began = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - began

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def compare(
        self, fast: Measured, plain: Measured | None, reference: Sequence[Tensor], tolerance: float | None = None
    ) -> None:
        """Without a `tolerance` the fast path is an exact one, and the plain path's own error sets it."""
        if tolerance is None:
            assert plain
            rounding = distance(plain.later, reference)
            if not rounding <= _MOST_PLAIN_ERROR:
                raise FaultError(f"The plain path itself is off by {rounding:.2g} from the result in fp32.")
            tolerance = max(_TIMES_THE_PLAIN_ERROR * rounding, self.least_tolerance)
        error = max(distance(fast.first, reference), distance(fast.later, reference))
        self.figures |= {"error": error, "tolerance": tolerance, "ms": 1000 * fast.seconds}
        if plain:
            self.figures |= {"plain_ms": 1000 * plain.seconds, "speedup": plain.seconds / fast.seconds}
            if fast.peak_bytes is not None and plain.peak_bytes is not None:
                self.figures |= {"peak_mib": fast.peak_bytes / 2**20, "plain_peak_mib": plain.peak_bytes / 2**20}
        if math.isinf(error):
            raise FaultError("Its result has NaN, infinite values or the wrong shape.")
        if error > tolerance:
            raise FaultError(f"Its result is off by {error:.2g}, where {tolerance:.2g} is allowed.")

    @property
    def least_tolerance(self) -> float:
        return _LEAST_TOLERANCE.get(self.device.type, _LEAST_GPU_TOLERANCE)

    def clear(self) -> None:
        """Networks have reference cycles, and would hold the device during the next check."""
        if self.device.type != "cpu":
            gc.collect()
            torch.get_device_module(self.device).empty_cache()


def _kept(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error of any tensor, relative to its norm. Infinite, and never NaN, if they cannot be compared."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return math.inf
    pairs = zip(found, expected, strict=True)
    errors = [float((ours.float() - right.float()).norm() / right.float().norm()) for ours, right in pairs]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def require_engaged(report: Report, feature: str, *others: str) -> None:
    """A fallback gives the right values, and so would pass for the fast path. `others` report only their failure."""
    for name in (feature, *others):
        if name in report.not_engaged:
            raise FaultError(f"The run fell back from {name}: {report.not_engaged[name]}.")
    if feature not in report.engaged:
        raise FaultError(f"The run did not use {feature}.")
