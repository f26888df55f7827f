"""The memory that each network works in, from shapes alone. The factors were counted with PyTorch's CPU allocator.

Each is a multiple of a tensor's size in the model's number format, and a number of bytes for what is fp32 in any case.
"""

from collections.abc import Sequence

import torch

from ...model.base import Footprint
from ...settings.sana_wm import CELL, CHUNK
from ...weights.spec import NetworkSpec
from .attention import GdnAttention
from .refiner import HISTORY

_DIT_ON_A_CHUNK = (16, 14)
_DIT_ON_A_VIDEO = (12, 38)
"""Both of the residual stream, in a model's first run, when the gate also runs the slower scans."""
_REFINER_AT_WORK = (14, 10)
"""Of one chunk's residual stream."""
_DECODER_AT_WORK = 6
"""Tensors of the decoder's last and largest shape that are alive at once."""


def dit_footprint(dit: NetworkSpec, latent: Sequence[int], dtype: torch.dtype) -> Footprint:
    """What a block keeps is the mean of the state that streaming carries, once that has stopped growing."""
    _, frames, height, width = latent
    frame = height * width * dit.settings.hidden_size
    carried = 0
    blocks = list(dit.skeleton.get_submodule("blocks").children())
    for block in blocks:
        carried += frame * (dit.settings.t_kernel_size // 2)
        if isinstance(attention := block.attn, GdnAttention):
            memories = dit.settings.hidden_size**2 // attention.heads * 4 // dtype.itemsize
            carried += 2 * (attention.conv_k.reach * frame + memories)
        else:
            carried += 4 * (2 * CHUNK + 1) * frame
    return Footprint(frames * frame, carried // len(blocks))


def dit_at_work(stream: int, size: int, *, streaming: bool) -> int:
    """Bytes, for a residual stream of so many values of `size` bytes."""
    multiple, fixed = _DIT_ON_A_CHUNK if streaming else _DIT_ON_A_VIDEO
    return stream * (multiple * size + fixed)


def refiner_bytes(refiner: NetworkSpec, latent: Sequence[int], size: int) -> tuple[int, int]:
    """What it carries from chunk to chunk, and what it works in besides."""
    _, frames, height, width = latent
    config = refiner.settings
    frame = height * width * config.num_attention_heads * config.attention_head_dim
    remembered = 1 + min(frames - 1, HISTORY) + CHUNK
    at_work = CHUNK * frame * (_REFINER_AT_WORK[0] * size + _REFINER_AT_WORK[1])
    return 2 * config.num_layers * remembered * frame * size, at_work


def decoder_state(vae: NetworkSpec, cells: int, size: int) -> int:
    """Bytes that the causal decoder carries for a latent frame of so many cells: the tail of every convolution."""
    values = 0
    for path, layer in vae.skeleton.get_submodule("decoder").named_modules():
        if isinstance(layer, torch.nn.Conv3d):
            values += (layer.kernel_size[0] - 1) * layer.in_channels * 4 ** _doublings(vae, path)
    return values * cells * size


def decoder_at_work(vae: NetworkSpec, cells: int, frames: int, size: int) -> int:
    """Bytes, to make so many frames in one call."""
    last = vae.skeleton.get_submodule("decoder.conv_out.conv")
    assert isinstance(last, torch.nn.Conv3d)
    values = (frames + 2) * cells * (CELL // vae.settings.patch_size) ** 2
    final = 3 * last.in_channels + 2 * last.out_channels  # Its input, that padded in two steps, and its output twice.
    return values * max(_DECODER_AT_WORK * last.in_channels, final) * size


def _doublings(vae: NetworkSpec, path: str) -> int:
    """How often the latent's sides have doubled when they reach this layer of the decoder."""
    place, *rest = path.split(".")
    if place == "up_blocks":
        return int(rest[0]) + (rest[1] == "resnets")
    return len(vae.settings.decoder_block_out_channels) if place == "conv_out" else 0
