"""Block offload: frozen weights wait in pinned RAM, and a copy visits the device for each call of their block.

Nothing is ever copied back, and the next block's copy overlaps with this one's arithmetic. A backward pass needs
gradient checkpointing, whose recomputation calls each block again; without it autograd would hold every copy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import brief
from ..report import Report
from .blocks import wrapped

_Slot = tuple[dict[str, Any], str]
"""A layer's table of parameters or of buffers, and a name in it."""


def spread(total: int, count: int) -> list[int]:
    """Evenly, so that resident blocks give the copies time."""
    count = min(count, total)
    return [(place + 1) * total // count - 1 for place in range(count)]


def _slots(module: nn.Module) -> list[_Slot]:
    tables: list[Any] = [table for layer in module.modules() for table in (layer._parameters, layer._buffers)]
    return [(table, name) for table in tables for name, tensor in table.items() if tensor is not None]


def _like(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values


@contextmanager
def offloaded(
    net: nn.Module, blocks: Sequence[nn.Module], device: torch.device, report: Report, *, pin: bool = True
) -> Iterator[None]:
    """Moves all of `net`, which is on the CPU, to `device` but for these blocks."""
    prefetcher = _BlockPrefetcher([_slots(block) for block in blocks], device)
    waiting = {id(table) for slots in prefetcher.slots for table, _ in slots}
    with torch.inference_mode(False):
        for table, name in _slots(net):
            if id(table) not in waiting:
                table[name] = _like(table[name], table[name].to(device))
    try:
        if pin:
            prefetcher.pin(report)
        with wrapped(blocks, lambda place, forward: partial(prefetcher.call, place, forward)):
            yield
    finally:
        prefetcher.close()


class _BlockPrefetcher:
    def __init__(self, slots: Sequence[list[_Slot]], device: torch.device) -> None:
        self.slots = slots
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: tuple[int, list[Tensor]] | None = None
        self._last = -1
        self._pinned: list[list[_Slot]] = []

    @torch.inference_mode(False)
    def pin(self, report: Report) -> None:
        if self._stream is None:
            return
        try:
            for slots in self.slots:
                self._pinned.append(slots)
                for table, name in slots:
                    table[name] = _like(table[name], table[name].pin_memory())
        except RuntimeError as error:
            report.not_engaged["pinned offload"] = f"RAM could not be pinned ({brief(error)}), so copies don't overlap"

    def call(self, place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        copies = self._receive(place)
        # A backward pass visits the blocks in reverse, starting with the last one again.
        backward = torch.is_grad_enabled() and 0 < place <= self._last
        turning = torch.is_grad_enabled() and place == len(self.slots) - 1 and not backward
        if backward:
            following = place - 1
        elif turning:
            following = place
        else:
            following = (place + 1) % len(self.slots)
        self._ahead = following, copies if following == place else self._send(following)
        self._last = place
        masters = [table[name] for table, name in self.slots[place]]
        try:
            # New tensors take the weights' places. Changing their data would also change what autograd has saved.
            for (table, name), copy in zip(self.slots[place], copies, strict=True):
                table[name] = copy
            return forward(*args, **kwargs)
        finally:
            for (table, name), master in zip(self.slots[place], masters, strict=True):
                table[name] = master

    def _receive(self, place: int) -> list[Tensor]:
        if self._ahead is None or self._ahead[0] != place:
            self._wait()  # An unwanted copy may still be writing to the memory that is about to be freed.
            self._ahead = None
            self._ahead = place, self._send(place)
        self._wait()
        return self._ahead[1]

    def _wait(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _send(self, place: int) -> list[Tensor]:
        """The memory belongs to the computing stream, so it is reused as soon as a block has run.

        The copy therefore waits for the work queued so far, which may still be reading that memory.
        """
        masters = [table[name] for table, name in self.slots[place]]
        copies = [torch.empty_like(master, device=self._device) for master in masters]
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for copy, master in zip(copies, masters, strict=True):
                copy.copy_(master, non_blocking=self._stream is not None)
        return [_like(master, copy) for master, copy in zip(masters, copies, strict=True)]

    @torch.inference_mode(False)
    def close(self) -> None:
        """The network may stay loaded for hours, and pinned RAM can be neither swapped nor used by other programs."""
        if self._stream:
            self._stream.synchronize()
        self._ahead = None
        for slots in self._pinned:
            for table, name in slots:
                table[name] = _like(table[name], torch.empty_like(table[name], pin_memory=False).copy_(table[name]))
            torch._C._host_emptyCache()  # Block by block, or RAM would hold the weights twice.
