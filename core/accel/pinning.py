"""Pinned RAM, from which a card copies while it computes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from ..errors import brief
from ..host import current_host
from ..report import Report
from ..weights.slots import Slot, size_of

IN_PLACE_FROM = 2**20
"""Bytes. PyTorch's own pinning makes a copy, and rounds its size up to a power of two: that is for small tensors."""
_PORTABLE = 1
_FEATURE = "pinned offload"


@contextmanager
def pinned(blocks: Sequence[Sequence[Slot]], device: torch.device, report: Report) -> Iterator[int]:
    """As many of the first blocks as the cap allows. Yields their number.

    Only for the while: a network may stay loaded for hours, and other programs cannot use pinned RAM.
    """
    host = current_host()
    sizes = [size_of(block) for block in blocks]
    allowed = host.pinnable(sum(sizes)) if host.pins else 0
    count = 0
    why = f"pinning is capped at {allowed / 2**30:.1f} GB"
    with ExitStack() as undo:
        try:
            while count < len(blocks) and sum(sizes[: count + 1]) <= allowed:
                for slot in blocks[count]:
                    _pin(slot, device, undo)
                count += 1
        except RuntimeError as error:
            why = f"no more RAM could be pinned ({brief(error)})"
        if host.pins and count < len(blocks):
            report.not_engaged[_FEATURE] = f"for {len(blocks) - count} of {len(blocks)} blocks, as {why}"
        yield count


@torch.inference_mode(False)
def _pin(slot: Slot, device: torch.device, undo: ExitStack) -> None:
    tensor = slot.tensor
    if tensor.nbytes < IN_PLACE_FROM:
        undo.callback(slot.put, tensor)
        slot.put(slot.like(tensor.pin_memory()))
    elif code := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE)):
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch.
            torch.ones(1, device=device)
        raise RuntimeError(f"CUDA error {code}")
    else:
        undo.callback(_unregister, tensor)


def _unregister(tensor: Tensor) -> None:
    """Takes the tensor and not its address, so that the memory outlives its registration."""
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
