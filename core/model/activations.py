"""The memory that a diffusion model at work takes beyond its weights. The factors were counted on a CPU."""

from ..settings.workload import Workload
from .model import Model
from .placement import DevicePlacement

# In multiples of the residual stream. Some intermediate values are fp32 in any case, hence the second number: bytes.
_FORWARD = (13, 1)
_SAVED_PER_BLOCK = (20, 10)
_BACKWARD = (22, 19)
_MORE_THAN_A_LORA = {"lokr": (11, 11), "dora": (0, 14)}
"""Streams more that another adapter saves in a block, and has alive in a block's backward."""
_LOHA_MATRICES = (3, 3.5)
"""The same for LoHa, which forms whole matrices, in multiples of the block's adapted weights."""


def activation_bytes(model: Model, workload: Workload, placement: DevicePlacement) -> int:
    size = placement.dtype.itemsize
    depth = len(model.blocks("dit"))
    latent = model.family.latent_shape(model.spec("vae"), workload.frames, workload.height, workload.width)
    footprint = model.family.footprint(
        model.spec("dit"), latent, workload.start_image, placement.hardware.device, placement.dtype
    )

    def streams(multiple: int, fixed: int = 0) -> int:
        return workload.batch * footprint.stream * (multiple * size + fixed)

    if not workload.trained_values:
        return streams(*_FORWARD) + depth * workload.branches * footprint.kept_per_block * size
    if workload.adapter == "loha":
        saved, backward = (round(each * workload.adapted_values * size / depth) for each in _LOHA_MATRICES)
    else:
        saved, backward = map(streams, _MORE_THAN_A_LORA.get(workload.adapter, (0, 0)))
    backward += streams(*_BACKWARD)
    if workload.checkpointing:
        return depth * streams(1) + backward
    return (depth - 1) * (streams(*_SAVED_PER_BLOCK) + saved) + backward
