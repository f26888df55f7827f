"""HunyuanVideo 1.5's VAE a few frames at a time, with the values of one pass over the whole clip.

The layers at the latent's own size take all frames at once: they are small, and their attention sees the whole past.
The rest are causal convolutions, which carry their last two frames from piece to piece.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...model.vae_memory import UNFOLDED, VaeWork
from .vae_layers import carrying_state, group_means, lean_norms

CELL = 16
STRIDE = 4
"""Pixels along a side, and frames, to a latent cell."""

PIXELS_AT_ONCE = 8 * 256 * 256
"""Over a piece's frames. Enough to keep a GPU busy."""

_AT_WORK = 7
"""Tensors of a piece's largest shape that are alive at once, with cuDNN's transposed copies."""
_AT_THE_LATENT = 12
"""The same, of the whole clip in the middle block."""


def piece_length(area: int, shortest: bool) -> int:
    """In latent frames, for frames of `area` pixels."""
    return 1 if shortest else max(1, PIXELS_AT_ONCE // (STRIDE * area))


@torch.no_grad()
def encode(encoder: Any, pixels: Tensor, shortest: bool = False) -> Tensor:
    """[batch, 3, frames, height, width] in -1..1 to the posterior's mean."""
    *outer, inner = encoder.down_blocks
    step = STRIDE * piece_length(pixels.shape[3] * pixels.shape[4], shortest)
    pieces = pixels.tensor_split(list(range(step - STRIDE + 1, pixels.shape[2], step)), dim=2)
    with lean_norms(encoder):
        x = _in_turn([encoder.conv_in, *outer], pieces, pixels.device)
        x = encoder.mid_block(inner(x))
        moments = encoder.conv_out(encoder.conv_act(encoder.norm_out(x))) + group_means(x, encoder.group_size)
    return moments.chunk(2, dim=1)[0]


@torch.no_grad()
def decode(decoder: Any, raw: Tensor, shortest: bool = False) -> Tensor:
    """A raw latent to pixels on the CPU, not yet clamped. Each piece leaves the device when it is done."""
    inner, *outer = decoder.up_blocks
    step = piece_length(raw.shape[3] * raw.shape[4] * CELL**2, shortest)
    with lean_norms(decoder):
        x = decoder.mid_block(decoder.conv_in(raw) + raw.repeat_interleave(decoder.repeat, dim=1))
        for block in inner.resnets:
            x = block(x)
        layers = [*inner.upsamplers, *outer, decoder.norm_out, decoder.conv_act, decoder.conv_out]
        return _in_turn(layers, x.split(step, dim=2), torch.device("cpu"))


def values_at_work(vae: Any, work: VaeWork) -> int:
    """How many values `encode` or `decode` holds at its peak."""
    frames, area, encoding, shortest, unfolding = work
    widths = vae.config.block_out_channels
    latent_frames = (frames - 1) // STRIDE + 1
    step = piece_length(area, shortest)
    piece = min(frames, STRIDE * step) * area * widths[0]
    # Each stage outside the latent's size has a convolution to resample, and two in each residual block.
    convolutions = 2 * (vae.config.layers_per_block + (not encoding)) + 1
    tails = 2 * convolutions * sum(width * area // 4**stage for stage, width in enumerate(widths))
    latent = latent_frames * area // CELL**2 * widths[-1]
    pieces = (_AT_WORK + UNFOLDED * unfolding) * piece + tails * (latent_frames > step) + 2 * latent
    kernel = max(weight.numel() for weight in (vae.encoder if encoding else vae.decoder).parameters())
    return max(pieces, _AT_THE_LATENT * latent) + kernel + 3 * frames * area * encoding


def _in_turn(layers: list[nn.Module], pieces: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each piece through all the layers, and then to `device`."""
    done = []
    with carrying_state(*layers) if len(pieces) > 1 else nullcontext():
        for x in pieces:
            for layer in layers:
                x = layer(x)
            done.append(x.to(device))
    return torch.cat(done, dim=2)
