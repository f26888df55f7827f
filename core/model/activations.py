"""The memory that a diffusion model at work takes beyond its weights. The factors were counted on a CPU."""

from typing import NamedTuple

import torch

from ..settings.workload import Workload
from .base import Footprint
from .model import Model
from .placement import DevicePlacement

# In multiples of the residual stream. Some intermediate values are fp32 in any case, hence the second number: bytes.
_FORWARD = (13, 1)
_SAVED_PER_BLOCK = (20, 10)
_BACKWARD = (22, 19)
_MORE_IN_FP16 = 6
"""Bytes: the stream is then fp32, and a block has up to three of it."""
_MORE_THAN_A_LORA = {"lokr": (11, 11), "dora": (0, 14)}
"""Streams more that another adapter saves in a block, and has alive in a block's backward."""
_LOHA_MATRICES = (3, 3.5)
"""The same for LoHa, which forms whole matrices, in multiples of the block's adapted weights."""


class _Block(NamedTuple):
    """In bytes."""

    input: int
    saved: int
    """If it is not recomputed."""
    backward: int
    """Alive while it is recomputed and goes backward."""


def activation_bytes(model: Model, workload: Workload, placement: DevicePlacement) -> int:
    """With checkpointing, the least: every block is recomputed whole."""
    size = placement.dtype.itemsize
    depth = len(model.blocks("dit"))
    if not workload.trained_values:
        footprint = _footprint(model, workload, placement)
        kept = depth * workload.branches * footprint.kept_per_block * size
        return workload.batch * footprint.stream * _bytes(_FORWARD, placement) + kept
    block = _block(model, workload, placement)
    return (depth * block.input if workload.checkpointing else (depth - 1) * block.saved) + block.backward


def unrecomputed_bytes(model: Model, workload: Workload, placement: DevicePlacement) -> int:
    """What a block holds beyond its input if it is not recomputed."""
    block = _block(model, workload, placement)
    return block.saved - block.input


def _block(model: Model, workload: Workload, placement: DevicePlacement) -> _Block:
    values = workload.batch * _footprint(model, workload, placement).stream
    size = placement.dtype.itemsize
    if workload.adapter == "loha":
        matrices = workload.adapted_values * size / len(model.blocks("dit"))
        saved, backward = (round(each * matrices) for each in _LOHA_MATRICES)
    else:
        saved, backward = (each * values * size for each in _MORE_THAN_A_LORA.get(workload.adapter, (0, 0)))
    return _Block(
        values * (4 if placement.dtype == torch.float16 else size),
        values * _bytes(_SAVED_PER_BLOCK, placement) + saved,
        values * _bytes(_BACKWARD, placement) + backward,
    )


def _bytes(factors: tuple[int, int], placement: DevicePlacement) -> int:
    """For each value of the stream."""
    return factors[0] * placement.dtype.itemsize + factors[1] + _MORE_IN_FP16 * (placement.dtype == torch.float16)


def _footprint(model: Model, workload: Workload, placement: DevicePlacement) -> Footprint:
    latent = model.family.latent_shape(model.spec("vae"), workload.frames, workload.height, workload.width)
    device = placement.hardware.device
    return model.family.footprint(model.spec("dit"), latent, workload.start_image, device, placement.dtype)
