"""Trying a VAE's work again in smaller pieces when memory runs out."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from ..accel import residency
from ..errors import is_out_of_memory
from ..report import Report
from ..settings.model import VaeOptions, smaller_tiles

T = TypeVar("T")


def with_smaller_tiles(options: VaeOptions, side: int) -> list[VaeOptions]:
    """For pictures whose longer side is `side`, from the largest tile down."""
    return [replace(options, tile=tile) for tile in smaller_tiles(options.tile, side)]


def first_that_fits(
    work: Callable[[VaeOptions], T],
    tries: Sequence[VaeOptions],
    doing: str,
    report: Report,
    device: torch.device | None = None,
) -> T:
    """`work` with each of `tries` until one does not run out of memory. The last one's error is raised.

    Before the second, idle networks leave `device`, and if there were any the first is tried once more.
    """
    options, *rest = tries
    how = ""
    while True:
        try:
            result = work(options)
            break
        except Exception as error:
            crowded = device if device and not how and residency.idle_bytes(device) else None
            if not (is_out_of_memory(error) and (rest or crowded)):
                raise
        if device:
            residency.make_room(device)
        release_memory()  # Only out here, as the error holds on to the tensors of the try that failed.
        if crowded:
            how = "with idle networks off the GPU (exact)"
        elif (options := rest.pop(0)).tile == tries[0].tile:
            how = "four frames at a time (exact)"
        else:
            how = f"in tiles of {options.tile} px (changes values slightly)"
    if how:
        report.note(f"{doing} ran out of memory, and was done again {how}.")
    return result


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
