"""What a block keeps from one chunk to the next, and what it is told for one call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....kernels.gdn.types import Chunk, Scanned, State
from ...settings.sana_wm import Dialect
from .camera.rays import Positions


@dataclass
class BranchState:
    scan: State | None = None
    key_tail: Tensor | None = None
    """The last frames that entered the key filter, [batch, frames, tokens, width]."""
    window: tuple[tuple[Tensor, Tensor], ...] = ()
    """A softmax block's keys and values, [batch, tokens, heads, size], of the first chunk and of the latest."""

    def tensors(self) -> Iterator[Tensor | None]:
        yield from (*(self.scan or ()), self.key_tail, *(tensor for pair in self.window for tensor in pair))


@dataclass
class BlockState:
    main: BranchState = field(default_factory=BranchState)
    camera: BranchState = field(default_factory=BranchState)
    feed_tail: Tensor | None = None
    """The last frames that entered the feed-forward's temporal convolution, [batch, frames, tokens, width]."""

    @property
    def nbytes(self) -> int:
        """Of the memory that it keeps alive."""
        tensors = (*self.main.tensors(), *self.camera.tensors(), self.feed_tail)
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


@dataclass(frozen=True)
class Call:
    """diffusers' block hands its grid size to attention and feed-forward unread, so this travels in its place."""

    positions: Positions
    dialect: Dialect
    scan: Callable[[Chunk, State | None], Scanned]
    state: BlockState
    remember: bool = False
    """Replace `state` with what the next chunk needs. Otherwise it is only read."""


def after_tail(tail: Tensor | None, frames: Tensor) -> Tensor:
    return frames if tail is None else torch.cat([tail, frames], dim=1)


def tail_of(frames: Tensor, count: int) -> Tensor:
    """A copy: a view would keep the whole chunk alive."""
    return frames[:, max(0, frames.shape[1] - count) :].clone()
