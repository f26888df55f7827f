"""Leaner stand-ins for layers of diffusers' HunyuanVideo 1.5 VAE. They compute the same values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn import functional

from ...patching import patched

_NORM_FLOOR = 1e-12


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


@contextmanager
def lean_norms(coder: nn.Module) -> Iterator[None]:
    """Without gradients only."""
    with ExitStack() as stack:
        for layer in coder.modules():
            if hasattr(layer, "gamma"):
                stack.enter_context(patched(layer, forward=partial(_normalize, layer)))
        yield


def _normalize(norm: Any, x: Tensor) -> Tensor:
    """Rounds as diffusers does, but widens to fp32 inside the kernels and so makes no fp32 copy."""
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.div(x, length.clamp_min_(_NORM_FLOOR), out=torch.empty_like(x)).mul_(norm.scale).mul_(norm.gamma)


@contextmanager
def carrying_state(*parts: nn.Module) -> Iterator[None]:
    """For the while each call of these parts takes the frames that follow those of the call before."""
    with ExitStack() as stack:
        for layer in (layer for part in parts for layer in part.modules()):
            if hasattr(layer, "time_causal_padding"):
                stack.enter_context(patched(layer, forward=_Convolution(layer)))
            elif getattr(layer, "add_temporal_upsample", False):
                stack.enter_context(patched(layer, forward=_Resampler(layer, _upsample)))
            elif getattr(layer, "add_temporal_downsample", False):
                stack.enter_context(patched(layer, forward=_Resampler(layer, _downsample)))
        yield


class _Convolution:
    """Looks back at the last frames of the piece before, where a clip's start repeats its first frame."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._tail: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        layer = self._layer
        padded = functional.pad(x, layer.time_causal_padding, layer.pad_mode)
        last = padded[:, :, x.shape[2] :]
        if self._tail is None:
            self._tail = last.clone()
        else:
            padded[:, :, : last.shape[2]] = self._tail
            self._tail.copy_(last)
        return layer.conv(padded)


class _Resampler:
    """A clip's first frame stands alone, and diffusers treats it so. In later pieces all frames are alike."""

    def __init__(self, layer: Any, later: Callable[[Any, Tensor], Tensor]) -> None:
        self._next: Callable[[Tensor], Tensor] = layer.forward
        self._later = partial(later, layer)

    def __call__(self, x: Tensor) -> Tensor:
        run, self._next = self._next, self._later
        return run(x)


def _upsample(layer: Any, x: Tensor) -> Tensor:
    unpack = partial(rearrange, pattern="b (t y x c) f h w -> b c (f t) (h y) (w x)", t=2, y=2, x=2)
    return unpack(layer.conv(x)) + unpack(x).repeat_interleave(layer.repeats, dim=1)


def _downsample(layer: Any, x: Tensor) -> Tensor:
    pack = partial(rearrange, pattern="b c (f t) (h y) (w x) -> b (t y x c) f h w", t=2, y=2, x=2)
    return pack(layer.conv(x)) + group_means(pack(x), layer.group_size)


def group_means(x: Tensor, size: int) -> Tensor:
    return reduce(x, "b (c g) f h w -> b c f h w", "mean", g=size)
