"""The program that we run in, as far as it shares the memory with us. On the command line there is none."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import psutil
import torch

from .report import Report

_PINNABLE_ON_WINDOWS = 0.4
"""Of all RAM. Windows refuses at about half, and so does WSL."""
_PINNABLE_ELSEWHERE = 0.75


@dataclass(frozen=True)
class Host:
    """What its user asks of the memory. A subclass can also free some."""

    reserved: int = 0
    """Bytes of the device that are left to other programs."""
    keeps: bool = True
    """Whether idle networks may stay on the device."""
    pins: bool = True
    overlaps: bool = True
    """Whether offload's copies have a stream of their own."""
    offloads_text: bool = False
    offloads_all: bool = False
    vae_on_cpu: bool = False
    prefers_disk: bool = False
    """A network that leaves the device is read again, rather than held in RAM."""
    prefers_swap: bool = False
    """No network is dropped for want of RAM."""
    obeyed: Mapping[str, str] = field(default_factory=dict)
    not_obeyed: Mapping[str, str] = field(default_factory=dict)
    """Both as in a `Report`."""

    def describe(self, report: Report) -> None:
        report.engaged.update(self.obeyed)
        report.not_engaged.update(self.not_obeyed)

    def idle_bytes(self, device: torch.device) -> int:
        """What its own models take there, and could give up."""
        return 0

    def free(self, device: torch.device, wanted: float) -> None:
        """Unloads its own models until so many bytes are free."""

    def free_ram(self, wanted: int) -> None:
        """Gives up RAM that it holds only for speed."""

    def pinnable(self, wanted: int) -> int:
        """How many of these bytes may be pinned."""
        windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
        share = _PINNABLE_ON_WINDOWS if windows else _PINNABLE_ELSEWHERE
        return min(wanted, int(share * psutil.virtual_memory().total))


_current: ContextVar[Host | None] = ContextVar("host", default=None)


def current_host() -> Host:
    return _current.get() or Host()


@contextmanager
def hosted(host: Host) -> Iterator[None]:
    token = _current.set(host)
    try:
        yield
    finally:
        _current.reset(token)
