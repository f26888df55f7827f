"""Loaded networks stay where they are, until something else needs the device or the RAM.

Text encoders give way first, as prompts are remembered; then the host's models; then whatever has been idle longest.
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from weakref import WeakSet

import psutil
import torch
from torch import nn

from ..host import current_host
from ..weights.slots import Slot, move, size_of, slots_of

CPU = torch.device("cpu")
_SPARE_RAM = 2 * 2**30
_SPARE_SHARE = 0.1
"""The larger of the two is left to results and to other programs."""
_TRIFLE = 2**26
"""Nothing is dropped for so few bytes."""

_residents: WeakSet["Resident"] = WeakSet()


class Resident:
    """A loaded network, each tensor of which is on a device or in RAM."""

    def __init__(self, net: nn.Module, device: torch.device, *, minor: bool) -> None:
        self.net: nn.Module | None = net
        self.device = device
        self.minor = minor
        """Seldom needed, like a text encoder."""
        self.users = 0
        self.training = False
        self.last_used = 0.0
        self._lent: list[Slot] = []
        self.count()
        _residents.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A network with a reference cycle would hold the device until the next garbage collection.

        It runs no tensor operation, as a collection can come in the middle of a trace.
        At exit the modules' globals may be gone.
        """
        for slot in [] if is_finalizing() else self._away():
            slot.table[slot.name] = None

    def count(self) -> None:
        """Once after each move, as the figures are asked for often."""
        self.on_device = size_of(self._away())
        self.in_ram = size_of(slots_of(self.net)) - self.on_device if self.net else 0

    def _away(self) -> list[Slot]:
        return [slot for slot in slots_of(self.net) if slot.tensor.device.type != "cpu"] if self.net else []

    def arrange(self, device: torch.device, waiting: Sequence[nn.Module]) -> None:
        """The `waiting` blocks in RAM, and all else on `device`. What is in place does not move."""
        assert self.net
        self.device = device
        try:
            move(slots_of(*waiting), CPU)
            move(slots_of(self.net, but=waiting), device)
        finally:
            self.count()

    def release(self) -> None:
        self.users -= 1
        self.training = self.training and self.users > 0
        self.last_used = time.monotonic()

    def evict(self, wanted: float = math.inf, promised: int = 0) -> None:
        """So many bytes go to RAM, of which `promised` more are about to be taken. Without room there it is dropped."""
        leaving = self._leaving(math.inf if self.minor else wanted)
        if not leaving:
            return
        if current_host().prefers_disk or not make_ram(size_of(leaving) + promised, leaving=self):
            self.drop()
        else:
            move(leaving, CPU)
            self.count()

    def lend(self, wanted: float) -> None:
        """Between two training steps, until `take_back`."""
        leaving = self._leaving(wanted)
        make_ram(size_of(leaving))
        self._lent += leaving
        move(leaving, CPU)
        self.count()

    def take_back(self) -> None:
        move(self._lent, self.device)
        self._lent = []
        self.count()

    def _leaving(self, wanted: float) -> list[Slot]:
        away, leaving = self._away(), []
        while away and wanted > 0:
            leaving.append(away.pop())
            wanted -= leaving[-1].tensor.nbytes
        return leaving

    def drop(self) -> None:
        """Going to "meta" frees the memory even while a traceback still refers to the network."""
        if self.net:
            move(slots_of(self.net), torch.device("meta"))
        self.net = None
        self.count()


def indexed(device: torch.device) -> torch.device:
    """As a tensor reports it."""
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def _idle(device: torch.device | None = None) -> list[Resident]:
    """In the order in which they give way."""
    idle = [each for each in _residents if not each.users and (device is None or each.device == indexed(device))]
    return sorted(idle, key=lambda each: (not each.minor, each.last_used))


def idle_bytes(device: torch.device) -> int:
    return sum(each.on_device for each in _idle(device))


def occupied() -> set[torch.device]:
    """The devices that hold an idle network."""
    return {each.device for each in _idle() if each.on_device}


def in_training(device: torch.device) -> list[Resident]:
    return [each for each in _residents if each.training and each.device == indexed(device)]


def unused_bytes(device: torch.device) -> int:
    """With what PyTorch has cached. 0 where unknown."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def evict(device: torch.device, wanted: float = math.inf) -> int:
    """Takes so many bytes of idle networks off the device. Returns how many went."""
    before = idle_bytes(device)
    _evict(_idle(device), lambda: wanted - (before - idle_bytes(device)), 0)
    return before - idle_bytes(device)


def _evict(residents: Sequence[Resident], lacking: Callable[[], float], promised: int) -> None:
    for each in residents:
        if each.on_device and (wanted := lacking()) > 0:
            each.evict(wanted, promised)


def make_room(
    device: torch.device,
    needed: float = math.inf,
    *,
    limit: float = math.inf,
    arriving: Resident | None = None,
    promised: int = 0,
) -> None:
    """Frees `needed` bytes of the device, counting what `arriving` has there. By default all that is idle leaves.

    `limit` is the most that all our networks and `needed` may come to. `promised` is RAM that is about to be taken.
    """
    if device.type == "cpu":
        return
    others = [each for each in _idle(device) if each is not arriving]

    def wanted() -> float:
        return needed - (arriving.on_device if arriving and arriving.device == device else 0)

    def over_limit() -> float:
        ours = sum(each.on_device for each in _residents if each is not arriving and each.device == device)
        return ours + needed - limit if math.isfinite(limit) else -math.inf

    def lacking() -> float:
        return max(wanted() - unused_bytes(device), over_limit())

    _evict([each for each in others if each.minor], lacking, promised)
    if wanted() > unused_bytes(device):
        current_host().free(device, wanted())
    _evict(others, lacking, promised)
    for each in sorted(in_training(device), key=lambda each: -each.on_device):
        if math.isfinite(needed) and (short := lacking()) > 0:
            each.lend(short)


def _spare_ram() -> int:
    memory = psutil.virtual_memory()
    return memory.available - max(_SPARE_RAM, int(_SPARE_SHARE * memory.total))


def usable_ram() -> int:
    """With what idle networks would give up."""
    return max(0, _spare_ram() + sum(each.in_ram for each in _idle()))


def make_ram(needed: int, *, leaving: Resident | None = None, sparing: Resident | None = None) -> bool:
    """Drops idle networks until so many bytes are free, and says if they are.

    Reading a network again is slow, but swapping is slower, and can end the process. For the sake of one that is
    `leaving` a device, only those are dropped that give way before it, and only if that is enough.
    """
    if needed <= max(_TRIFLE, _spare_ram()) or current_host().prefers_swap:
        return True
    idle = [each for each in _idle() if each is not sparing]
    if leaving in idle:
        idle = idle[: idle.index(leaving)]
        if needed > _spare_ram() + sum(each.in_ram for each in idle):
            return False
    else:
        current_host().free_ram(needed)
    lacking = needed - _spare_ram()
    for each in idle:
        if lacking > 0 and each.in_ram:
            lacking -= each.in_ram
            each.drop()
    return lacking <= 0
