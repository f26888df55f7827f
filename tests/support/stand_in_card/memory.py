"""Tensors on the card. Each is a plain CUDA tensor, whose storage keeps a CPU or meta storage alive."""

import math

import torch

from .native import shim

SMALL = 1 << 13
"""At full size, tensors of more elements have no values. Masks, token ids, timesteps and losses keep theirs."""
_GRANULE = 512


class Block:
    _next_address = 1 << 56  # No memory lies up there.

    def __init__(self, card, storage):
        self.card, self.size = card, 0
        self.storage = storage
        self.blank = storage.device.type == "meta"
        self.fill = 1
        """What every element of a blank block reads as."""
        size = math.ceil(storage.nbytes() / _GRANULE) * _GRANULE
        card.allocate(size)
        self.size = size
        self.address = Block._next_address if self.blank else storage.data_ptr()
        Block._next_address += size

    def __del__(self):
        self.card.used -= self.size


def block_of(tensor):
    return tensor.untyped_storage().block


def bind(card, tensor, storage):
    """Makes `tensor` a CUDA tensor over this storage, in place."""
    block = Block(card, storage)
    shim().relabel(tensor._cdata, block.address, storage.nbytes())
    tensor.untyped_storage().block = block
    return tensor


def over(storage, like):
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def inner(tensor):
    """The same memory, as a CPU or meta tensor."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.untyped_storage().nbytes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return over(block_of(tensor).storage, tensor)


def blank(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def fill_of(tensor):
    values = inner(tensor)
    if values.is_meta:
        return block_of(tensor).fill
    return values[(0,) * values.ndim].item() if values.numel() else 1


def with_values(tensor):
    values = inner(tensor)
    return torch.full(tensor.shape, fill_of(tensor), dtype=tensor.dtype, device="cpu") if values.is_meta else values


def placed(card, result, fill=1):
    """A kernel's new CPU or meta tensor, as one on the card."""
    if card.full_size and result.numel() > SMALL:
        result = blank(result)
    elif result.is_meta:
        result = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cpu").fill_(fill)
    else:
        result = over(result.untyped_storage(), result)  # The kernel may know its own by another name.
    block_of(bind(card, result, result.untyped_storage())).fill = fill
    return result


def touched_bytes(tensor):
    """An expanded axis is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return math.prod(sizes) * tensor.itemsize
