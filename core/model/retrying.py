"""Trying a VAE's work again in smaller pieces when memory runs out."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from ..errors import is_out_of_memory
from ..report import Report
from ..settings.model import VaeOptions, smaller_tiles

T = TypeVar("T")


def with_smaller_tiles(options: VaeOptions, side: int) -> list[VaeOptions]:
    """For pictures whose longer side is `side`, from the largest tile down."""
    return [replace(options, tile=tile) for tile in smaller_tiles(options.tile, side)]


def first_that_fits(work: Callable[[VaeOptions], T], tries: Sequence[VaeOptions], doing: str, report: Report) -> T:
    """`work` with each of `tries` until one does not run out of memory. The last one's error is raised."""
    for options in tries:
        try:
            result = work(options)
            break
        except Exception as error:
            if options is tries[-1] or not is_out_of_memory(error):
                raise
        release_memory()  # Only out here, as the error holds on to the tensors of the try that failed.
    if options is not tries[0]:
        how = "four frames at a time (exact)"
        if options.tile != tries[0].tile:
            how = f"in tiles of {options.tile} px (changes values slightly)"
        report.note(f"{doing} ran out of memory, and was done again {how}.")
    return result


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
