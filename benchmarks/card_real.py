"""A real GPU, held to a smaller card's size, with those of the stand-in's counts that can be measured on one."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from stand_in_card import GIB, Card


@dataclass(eq=False)
class Measured:
    peak: int = 0
    sync_sites: Counter[str] = field(default_factory=Counter)
    """PyTorch does not report a wait for an event."""
    ram_peak: None = None
    pinned_peak: None = None


class RealCard:
    def __init__(self, gib: float) -> None:
        room, (free, whole) = int((gib - Card.taken_gib) * GIB), torch.cuda.mem_get_info()
        if free < room:
            raise SystemExit(f"The GPU has {free / GIB:.1f} GiB free, and a card of {gib} GB has {room / GIB:.1f}.")
        torch.cuda.set_per_process_memory_fraction(room / whole)
        vars(torch.cuda)["mem_get_info"] = lambda device=None: (room - torch.cuda.memory_reserved(), int(gib * GIB))
        self._open: list[Measured] = []
        shown = warnings.showwarning

        def show(message: object, category: type, filename: str, line: int, *rest: object) -> None:
            if "called a synchronizing CUDA operation" not in str(message):
                return shown(str(message), category, filename, line)
            for measured in self._open:
                measured.sync_sites[f"{filename}:{line}"] += 1
            return None

        vars(warnings)["showwarning"] = show
        torch.cuda.set_sync_debug_mode("warn")

    @contextmanager
    def counting(self) -> Iterator[Measured]:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        self._note_peak()
        self._open.append(measured := Measured())
        try:
            yield measured
        finally:
            self._note_peak()
            self._open.remove(measured)

    def _note_peak(self) -> None:
        for measured in self._open:
            measured.peak = max(measured.peak, torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
