"""Block offload: frozen weights wait in pinned RAM, and a copy visits the device for each call of their block.

Nothing is ever copied back, and the next block's copy overlaps with this one's arithmetic. A backward pass needs
gradient checkpointing, whose recomputation calls each block again; without it autograd would hold every copy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..host import current_host
from ..report import Report
from ..weights.slots import Slot, slots_of
from .blocks import wrapped
from .pinning import pinned


def spread(total: int, count: int) -> list[int]:
    """Evenly, so that resident blocks give the copies time."""
    count = min(count, total)
    return [(place + 1) * total // count - 1 for place in range(count)]


@contextmanager
def offloaded(
    blocks: Sequence[nn.Module], device: torch.device, report: Report, *, training: bool = False
) -> Iterator[None]:
    """These blocks are on the CPU, and the rest of their network is on `device`."""
    slots = [slots_of(block) for block in blocks]
    with ExitStack() as stack:
        count = stack.enter_context(pinned(slots, device, report)) if device.type == "cuda" else len(blocks)
        prefetcher = stack.enter_context(closing(_BlockPrefetcher(slots, device, count, training)))
        stack.enter_context(wrapped(blocks, lambda place, forward: partial(prefetcher.call, place, forward)))
        yield


class _BlockPrefetcher:
    def __init__(self, slots: Sequence[list[Slot]], device: torch.device, pinned: int, training: bool) -> None:
        """The first `pinned` blocks are."""
        self._slots = slots
        self._device = device
        self._pinned = pinned
        self._training = training
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and current_host().overlaps else None
        self._ahead: tuple[int, list[Tensor]] | None = None

    def call(self, place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        copies = self._receive(place)
        following = self._following(place)
        with ExitStack() as afterwards:
            if following != place:
                self._ahead = following, self._room_for(following)
                if following < self._pinned:
                    self._send(*self._ahead)
                else:  # This copy holds up the caller, so the device gets its work first.
                    afterwards.callback(self._send, *self._ahead)
            for slot, copy in zip(self._slots[place], copies, strict=True):
                afterwards.callback(slot.put, slot.tensor)
                slot.put(copy)
            return forward(*args, **kwargs)

    def _following(self, place: int) -> int:
        """A backward pass visits the blocks in reverse. At either turn the same block comes again."""
        if torch._C._current_graph_task_id() != -1:
            return max(place - 1, 0)
        if self._training and torch.is_grad_enabled():
            return min(place + 1, len(self._slots) - 1)
        return (place + 1) % len(self._slots)

    def _receive(self, place: int) -> list[Tensor]:
        if self._ahead is None or self._ahead[0] != place:
            self._wait()  # An unwanted copy may still be writing to the memory that is about to be freed.
            self._ahead = None
            self._ahead = place, self._room_for(place)
            self._send(*self._ahead)
        self._wait()
        return self._ahead[1]

    def _wait(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @torch.inference_mode(False)
    def _room_for(self, place: int) -> list[Tensor]:
        """The memory belongs to the computing stream, so it is reused as soon as a block has run.

        The copy therefore waits for the work queued so far, which may still be reading that memory.
        """
        copies = [slot.like(torch.empty_like(slot.tensor, device=self._device)) for slot in self._slots[place]]
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return copies

    def _send(self, place: int, copies: list[Tensor]) -> None:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for copy, slot in zip(copies, self._slots[place], strict=True):
                copy.copy_(slot.tensor, non_blocking=self._device.type == "cuda")

    def close(self) -> None:
        """No copy may be under way when its source is unpinned."""
        if self._device.type == "cuda":
            (self._stream or torch.cuda.current_stream(self._device)).synchronize()
        self._ahead = None
