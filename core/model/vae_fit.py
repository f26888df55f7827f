"""The largest tile with which a VAE's work fits the device, by the estimate."""

from dataclasses import replace

import torch

from ..report import Report
from ..settings.model import VaeOptions, smaller_tiles
from ..settings.workload import Workload
from .memory import budget, weight_bytes
from .model import Model
from .vae import resolved
from .vae_memory import vae_bytes


def fitting_tile(
    model: Model, options: VaeOptions, shape: tuple[int, int, int], device: torch.device, *, encoding: bool = False
) -> int:
    """For pixels of `shape`: frames, height and width. The one asked for if it fits, and the smallest if none does."""
    asked = resolved(model, options).tile or 0
    if (limit := budget(model, device)) is None:
        return asked
    placement = model.placement(device, options.precision, roles=["vae"])
    room = limit - weight_bytes(model, "vae", placement)

    def fits(tile: int) -> bool:
        return vae_bytes(model, Workload(*shape, vae_tile=tile), placement, options, encoding=encoding) <= room

    tiles = [asked, *smaller_tiles(asked, max(shape[1:]))]
    return next(filter(fits, tiles), tiles[-1])


def fitted_for_decoding(
    model: Model, options: VaeOptions, shape: tuple[int, int, int], device: torch.device, report: Report
) -> VaeOptions:
    """Windows spills to RAM instead of failing, so waiting for an out-of-memory error is not enough."""
    tile = fitting_tile(model, options, shape, device)
    if tile != resolved(model, options).tile:
        report.engaged["VAE tiles"] = f"{tile} px, to fit the memory (changes values slightly)"
    return replace(options, tile=tile)
