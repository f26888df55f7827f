"""Tensors on the card. Each is a plain CUDA tensor, whose storage keeps a CPU storage alive or is blank."""

import math
from typing import NamedTuple

import torch

from .native import shim

SMALL = 1 << 13
"""At full size, tensors of more elements are blank. Masks, token ids, timesteps and losses keep their values."""
CPU, META = torch.device("cpu"), torch.device("meta")
_GRANULE = 512


class Block:
    _next_address = 1 << 56  # No memory lies up there.
    size = 0

    def __init__(self, card, size, storage, fill):
        self.card = card
        self.storage = storage
        """None if it is blank."""
        self.fill = fill
        """What every element of a blank block reads as."""
        card.allocate(size := -(-size // _GRANULE) * _GRANULE)
        self.size = size
        self.address = Block._next_address if storage is None else storage.data_ptr()
        Block._next_address += size

    def __del__(self):
        self.card.used -= self.size


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self, device):
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def on(self, card, fill=1):
        """A new tensor on the card, at full size."""
        return moved(card, self.empty(META) if self.shape.numel() > SMALL else self.empty(CPU).fill_(fill), fill)


def block_of(tensor):
    return tensor.untyped_storage().block


def moved(card, tensor, fill=1, source=None):
    """Makes `tensor` a CUDA tensor in place, over the memory of `source` or else its own."""
    source = tensor if source is None else source
    storage = source.untyped_storage()
    block = Block(card, storage.nbytes(), None if source.is_meta else storage, fill)
    shim().relabel(tensor._cdata, block.address, storage.nbytes())
    tensor.untyped_storage().block = block
    return tensor


def _over(storage, like):
    return torch.empty(0, dtype=like.dtype, device=CPU).set_(storage, like.storage_offset(), like.shape, like.stride())


def is_blank(tensor):
    return tensor.is_cuda and tensor.numel() and block_of(tensor).storage is None


def values_of(tensor):
    """The same memory as a CPU tensor, unless it is blank."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return Layout.of(tensor).empty(CPU)
    block = block_of(tensor)
    if block.storage is None:
        return torch.full(tensor.shape, block.fill, dtype=tensor.dtype, device=CPU)
    values = _over(block.storage, tensor)
    torch._C._set_conj(values, tensor.is_conj())  # The backward of a complex product conjugates lazily.
    return values


def fill_of(tensor):
    if is_blank(tensor):
        return block_of(tensor).fill
    return values_of(tensor)[(0,) * tensor.ndim].item() if tensor.numel() else 1


def placed(card, result):
    """A CPU kernel's result, as a new tensor on the card."""
    if card.full_size and result.numel() > SMALL:
        return Layout.of(result).on(card)
    return moved(card, _over(result.untyped_storage(), result))


def touched_bytes(tensor):
    """An expanded axis is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return math.prod(sizes) * tensor.itemsize
