"""What the benchmarks share: interleaved timing, peak tensor memory, and the closing line of JSON."""

import gc
import json
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def interleaved(cases: Mapping[str, Callable[[], Any]], rounds: int = 5, warmup: int = 1) -> dict[str, float]:
    """Median seconds per case. Each round runs every case once, so that drift hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(warmup + rounds):
        for name, case in cases.items():
            synchronize()
            started = time.perf_counter()
            case()
            synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[warmup:]) for name, values in times.items()}


def peak_bytes(case: Callable[[], Any]) -> int:
    """The most memory that PyTorch's allocator held during the call, beyond what it held before."""
    peaks: list[int] = []
    with noting_peak(peaks.append):
        case()
    return peaks[0]


@contextmanager
def noting_peak(note: Callable[[int], None]) -> Iterator[None]:
    gc.collect()  # Earlier garbage that is freed meanwhile would be taken off the peak.
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        note(torch.cuda.max_memory_allocated() - before)
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield
    results: Any = profiler.profiler
    changes = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    note(peak)


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()


def finish(**figures: Any) -> None:
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{platform.machine()} CPU"
    line = json.dumps({**figures, "hardware": hardware, "threads": torch.get_num_threads(), "torch": torch.__version__})
    print(json.dumps(json.loads(line, parse_float=lambda text: float(f"{float(text):.4g}"))))
