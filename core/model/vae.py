"""Running any family's VAE within memory: overlapping tiles, and smaller ones if memory runs out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from ..report import Report
from ..settings.model import VaeOptions
from .base import Loaded, Tensors
from .convolutions import convolving
from .model import Model
from .retrying import first_that_fits, with_smaller_tiles
from .vae_memory import VaeWork, vae_values

_MANY = 1024
"""A multiple of every VAE's compression, in space and in time."""


def resolved(model: Model, options: VaeOptions) -> VaeOptions:
    return replace(options, tile=model.defaults.vae_tile) if options.tile is None else options


def to_signed(frames: Tensor) -> Tensor:
    """uint8 [frames, height, width, 3] to [1, 3, frames, height, width] in -1..1."""
    return rearrange(frames, "f h w c -> 1 c f h w").float().div_(127.5).sub_(1)


@torch.no_grad()
def encode(
    model: Model,
    loaded: Loaded,
    pixels: Tensor,
    options: VaeOptions,
    report: Report | None = None,
    *,
    keep_tile: bool = False,
) -> Tensor:
    """[1, 3, frames, height, width] in -1..1 to a model-space latent on the CPU.

    If memory runs out it tries smaller pieces. With `keep_tile`, only those that give the same values.
    """
    report = report or Report()
    scale = _scale(model)

    def attempt(options: VaeOptions) -> Tensor:
        def run(tile: Tensor) -> Tensor:
            return model.family.encode_pixels(loaded, tile.to(loaded.device, loaded.dtype), options).float().cpu()

        return _tiled(run, pixels, (options.tile or 0) // scale, scale, 1)

    tries = _tries(model, options, pixels.shape[2:], retile=not keep_tile)
    with convolving(loaded.nets["vae"], loaded.device, loaded.dtype, options.cudnn, report):
        return model.to_model_space(first_that_fits(attempt, tries, "Encoding", report, loaded.device))


@torch.no_grad()
def decode(
    model: Model,
    loaded: Loaded,
    latent: Tensor,
    options: VaeOptions,
    tick: Callable[[], None] = lambda: None,
    report: Report | None = None,
) -> Tensor:
    """A model-space latent [1, channels, ...] to [frames, height, width, 3] in 0..1 on the CPU.

    If memory runs out it tries smaller pieces. `tick` is called before each tile, and may raise to cancel.
    """
    report = report or Report()
    scale = _scale(model)

    def attempt(options: VaeOptions) -> Tensor:
        def run(tile: Tensor) -> Tensor:
            tick()
            return model.family.decode_pixels(loaded, tile.to(loaded.device, loaded.dtype), options).float().cpu()

        return _tiled(run, model.to_raw(latent), (options.tile or 0) // scale, 1, scale)

    tries = _tries(model, options, pixel_shape(model, latent))
    with convolving(loaded.nets["vae"], loaded.device, loaded.dtype, options.cudnn, report):
        pixels = first_that_fits(attempt, tries, "Decoding", report, loaded.device)
    frames = rearrange(pixels, "1 c f h w -> f h w c")
    # Clamping would hide an overflow, which the caller should see.
    return frames.nan_to_num_(torch.nan, torch.nan, torch.nan).add_(1).div_(2).clamp_(0, 1)


def encode_start(
    model: Model,
    loaded: Loaded,
    frame: Tensor,
    options: VaeOptions,
    report: Report | None = None,
    *,
    keep_tile: bool = False,
) -> Tensors:
    """What a start image [1, 3, 1, height, width] adds to a condition. The frame is encoded alone."""
    latent = encode(model, loaded, frame, options, report, keep_tile=keep_tile)
    return model.family.encode_start(loaded, frame[:, :, 0], latent)


def pixel_shape(model: Model, latent: Tensor) -> tuple[int, int, int]:
    """The frames, height and width that a latent [batch, channels, ...] decodes to."""
    frames, height, width = latent.shape[2:]
    stride = _MANY // max(1, model.family.latent_shape(model.spec("vae"), _MANY + 1, _MANY, _MANY)[1] - 1)
    return (frames - 1) * stride + 1, height * _scale(model), width * _scale(model)


def _tries(model: Model, options: VaeOptions, shape: Sequence[int], retile: bool = True) -> list[VaeOptions]:
    """For pixels of `shape`: as asked, then fewer frames at a time if that takes less, then smaller tiles."""
    frames, *sides = shape
    tries = [options := resolved(model, options)]
    work = VaeWork(frames, math.prod(min(side, options.tile or side) for side in sides))
    if not options.patch_convolutions and vae_values(model, work._replace(shortest=True)) < vae_values(model, work):
        tries.append(replace(options, patch_convolutions=True))
    return tries + with_smaller_tiles(tries[-1], max(sides)) * retile


def _scale(model: Model) -> int:
    """Pixels per latent cell, along one side."""
    return _MANY // model.family.latent_shape(model.spec("vae"), 1, _MANY, _MANY)[-1]


def _tiled(run: Callable[[Tensor], Tensor], x: Tensor, tile: int, cell_in: int, cell_out: int) -> Tensor:
    """`run` on tiles of `tile` latent cells that overlap by at least a quarter, cross-faded where they do."""
    height, width = (side // cell_in for side in x.shape[-2:])
    if not tile or max(height, width) <= tile:
        return run(x)

    def window(top: int, left: int, cell: int) -> tuple:
        return (..., slice(top * cell, (top + tile) * cell), slice(left * cell, (left + tile) * cell))

    total = torch.zeros(0)
    weights = torch.zeros(height * cell_out, width * cell_out)
    for top in _starts(height, tile):
        for left in _starts(width, tile):
            piece = run(x[window(top, left, cell_in)])
            if not total.numel():
                total = piece.new_zeros(*piece.shape[:-2], *weights.shape)
            weight = _fade(piece.shape[-2])[:, None] * _fade(piece.shape[-1])
            total[window(top, left, cell_out)] += piece * weight
            weights[window(top, left, cell_out)] += weight
    return total.div_(weights)


def _starts(extent: int, tile: int) -> list[int]:
    last = max(0, extent - tile)
    return [*range(0, last, tile - tile // 4), last]


def _fade(length: int) -> Tensor:
    rising = torch.arange(length) + 0.5
    return torch.minimum(rising, rising.flip(0)).clamp_max(length / 4)
