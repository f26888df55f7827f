"""What the card is, what it holds and what it has counted."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path

import torch

from .native import Ram, shim

GIB = 2**30
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent))

# An RTX 3060, by its data sheet. Only `Card.clock` uses these.
_FLOPS_PER_SECOND = {1: 100e12, 2: 25e12, 4: 12.5e12, 8: 0.2e12}
_BYTES_PER_SECOND = 360e9
_LAUNCH_SECONDS = 5e-6


@dataclass
class Counts:
    """Sizes are in bytes."""

    peak: int = 0
    up: int = 0
    down: int = 0
    read: int = 0
    """From model files, at full size."""
    traffic: int = 0
    """What the kernels read and write, each tensor once. Copies to and from RAM are not in it."""
    flops: int = 0
    """Of products, convolutions and attention, two to a multiply-add."""
    attention_flops: int = 0
    """Attention's share of `flops`."""
    kernels: Counter = field(default_factory=Counter)
    """Launches by operator. An operator counts once, even one over a list of tensors."""
    sync_sites: Counter = field(default_factory=Counter)
    """Where the host waited for the card, and why."""
    ram_peak: int = 0
    """Of tensors, pinned ones included. At full size only."""
    pinned_peak: int = 0

    @property
    def launches(self):
        return self.kernels.total()

    @property
    def syncs(self):
        return self.sync_sites.total()


@dataclass
class Card:
    gib: float = 12
    capability: tuple[int, int] = (8, 6)
    name: str = "NVIDIA GeForce stand-in"
    flash: bool = True
    """False is a build without flash attention, as on Windows."""
    taken_gib: float = 1.1
    """By the desktop and CUDA's context."""
    ram_gib: float | None = None
    """What psutil reports, at full size. None leaves it alone."""
    system_gib: float = 6
    """The RAM that other programs hold."""

    full_size: bool = field(default=False, init=False)
    fraction: float = field(default=1.0, init=False)
    used: int = field(default=0, init=False)
    peak: int = field(default=0, init=False)
    clock: float = field(default=0.0, init=False)
    """Seconds by arithmetic, for CUDA events: code that times two paths then makes the same choice every time."""
    ram: Ram = field(init=False, repr=False)
    _counts: list[Counts] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self):
        self.ram = shim().install().contents

    @property
    def total(self):
        return int(self.gib * GIB)

    @property
    def free(self):
        return self.total - int(self.taken_gib * GIB) - self.used

    @contextmanager
    def restored(self):
        """Its settings may be changed meanwhile."""
        settings = {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.init}
        try:
            yield
        finally:
            vars(self).update(settings, fraction=1.0)
            self.ram.pinned_limit = 2**63 - 1

    @contextmanager
    def counting(self):
        """May be nested."""
        self._note_ram()
        counts = Counts(peak=self.used)
        self._counts.append(counts)
        try:
            yield counts
        finally:
            self._note_ram()
            self._counts[:] = [other for other in self._counts if other is not counts]

    def _note_ram(self):
        for counts in self._counts:
            counts.ram_peak = max(counts.ram_peak, self.ram.peak)
            counts.pinned_peak = max(counts.pinned_peak, self.ram.pinned_peak)
        self.ram.peak, self.ram.pinned_peak = self.ram.used, self.ram.pinned

    def allocate(self, size):
        if size > min(self.free, self.fraction * self.total - self.used):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB. The stand-in card has a total capacity "
                f"of {self.gib:.2f} GiB of which {self.free / GIB:.2f} GiB is free."
            )
        self.used += size
        self.peak = max(self.peak, self.used)
        for counts in self._counts:
            counts.peak = max(counts.peak, self.used)

    def add(self, **amounts):
        for counts in self._counts:
            for name, amount in amounts.items():
                setattr(counts, name, getattr(counts, name) + amount)

    def launch(self, name, traffic, flops=0, itemsize=2):
        """`itemsize` is that of the factors."""
        self.clock += max(_LAUNCH_SECONDS, traffic / _BYTES_PER_SECOND, flops / _FLOPS_PER_SECOND.get(itemsize, 1e12))
        for counts in self._counts:
            counts.kernels[name] += 1
            counts.traffic += traffic
            counts.flops += flops
            counts.attention_flops += flops if "attention" in name else 0

    def sync(self, why):
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        for counts in self._counts:
            counts.sync_sites[f"{frame.f_code.co_filename}:{frame.f_lineno} ({why})"] += 1
