"""The largest tile with which a VAE's work fits the device, by the estimate."""

from dataclasses import replace

import torch

from ..report import Report
from ..settings.model import VaeOptions, smaller_tiles
from ..settings.workload import Workload
from .memory import budget, placement_of, weight_bytes, with_room
from .model import Model
from .placement import device_for
from .vae import resolved
from .vae_memory import vae_bytes


def fitting_tile(
    model: Model, options: VaeOptions, shape: tuple[int, int, int], device: torch.device, *, encoding: bool = False
) -> int:
    """For pixels of `shape`: frames, height and width. The one asked for if it fits, and the smallest if none does."""
    asked = resolved(model, options).tile or 0
    if device_for([model.family.parts["vae"]], device) != device or (limit := budget(model, device)) is None:
        return asked

    def fits(tile: int) -> bool:
        return _needs(model, replace(options, tile=tile), shape, device, encoding) <= limit

    tiles = [asked, *smaller_tiles(asked, max(shape[1:]))]
    return next(filter(fits, tiles), tiles[-1])


def fitted_for_decoding(
    model: Model, options: VaeOptions, shape: tuple[int, int, int], device: torch.device, report: Report
) -> tuple[Model, VaeOptions]:
    """Windows spills to RAM instead of failing, so waiting for an out-of-memory error is not enough."""
    tile = fitting_tile(model, options, shape, device)
    if tile != resolved(model, options).tile:
        report.engaged["VAE tiles"] = f"{tile} px, to fit the memory (changes values slightly)"
    options = replace(options, tile=tile)
    at_work = _needs(model, options, shape, device) - weight_bytes(model, "vae", placement_of(model, "vae", device))
    return with_room(model, "vae", at_work, device), options


def _needs(
    model: Model, options: VaeOptions, shape: tuple[int, int, int], device: torch.device, encoding: bool = False
) -> int:
    """With the weights, in the precision that `options` asks for."""
    placement = model.placement(device_for([model.family.parts["vae"]], device), options.precision, roles=["vae"])
    at_work = vae_bytes(model, Workload(*shape, vae_tile=options.tile), placement, options, encoding=encoding)
    return weight_bytes(model, "vae", placement) + at_work
