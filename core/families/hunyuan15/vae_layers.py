"""Leaner stand-ins for two layers of diffusers' HunyuanVideo 1.5 VAE. They compute the same values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

PATCH_FRAMES = 4


def use_lean_attention(vae: Any) -> None:
    """diffusers builds a tokens-by-tokens mask, and fails on batches. Attending frame by frame needs no mask."""
    for coder in (vae.encoder, vae.decoder):
        for block in coder.mid_block.attentions:
            block.forward = partial(_attend_to_the_past, block)


def _attend_to_the_past(block: Any, x: Tensor) -> Tensor:
    normed = block.norm(x)
    q, k, v = (
        rearrange(project(normed), "b c f h w -> b 1 (f h w) c").contiguous()
        for project in (block.to_q, block.to_k, block.to_v)
    )
    height, width = x.shape[-2:]
    area = height * width
    frames = [
        functional.scaled_dot_product_attention(q[:, :, end - area : end], k[:, :, :end], v[:, :, :end])
        for end in range(area, q.shape[2] + 1, area)
    ]
    return x + block.proj_out(rearrange(frames, "f b 1 (h w) c -> b c f h w", h=height))


def _convolve_in_patches(layer: Any, x: Tensor) -> Tensor:
    """A causal convolution over a few frames at a time, so that no padded copy of the whole clip exists."""
    *spatial, history = layer.time_causal_padding[:5]
    out = x.new_empty(len(x), layer.conv.out_channels, *x.shape[2:])
    for start in range(0, x.shape[2], PATCH_FRAMES):
        first = max(0, start - history)
        piece = functional.pad(
            x[:, :, first : start + PATCH_FRAMES], (*spatial, history - start + first, 0), layer.pad_mode
        )
        out[:, :, start : start + PATCH_FRAMES] = layer.conv(piece)
    return out


@contextmanager
def patched_convolutions(vae: nn.Module) -> Iterator[None]:
    layers = [layer for layer in vae.modules() if hasattr(layer, "time_causal_padding")]
    try:
        for layer in layers:
            layer.forward = partial(_convolve_in_patches, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
