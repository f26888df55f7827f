"""The memory that a VAE at work takes beyond its weights."""

import math
from typing import NamedTuple, Protocol, runtime_checkable

from torch import nn

from ..settings.model import VaeOptions
from ..settings.workload import Workload
from ..weights.spec import NetworkSpec
from .convolutions import unfolds
from .model import Model
from .placement import DevicePlacement

UNFOLDED = 27
"""Without cuDNN a convolution copies its input once for each place in its 3x3x3 kernel."""

_VAE_AT_WORK = 6
"""Tensors of the decoder's last and largest shape that are alive at once."""


class VaeWork(NamedTuple):
    frames: int
    area: int
    """Of one tile, in pixels."""
    encoding: bool = False
    shortest: bool = False
    """Whether it takes as few frames at a time as it can."""
    unfolding: bool = False


@runtime_checkable
class CountsItsVae(Protocol):
    """A family whose VAE works along time, and so needs a count of its own."""

    def vae_values(self, vae: NetworkSpec, work: VaeWork) -> int:
        """How many values are on the device at the peak, without the weights."""


def vae_bytes(
    model: Model,
    workload: Workload,
    placement: DevicePlacement,
    options: VaeOptions | None = None,
    *,
    encoding: bool = False,
) -> int:
    """The tile is the workload's."""
    options = options or VaeOptions()
    area = math.prod(min(side, workload.vae_tile or side) for side in (workload.height, workload.width))
    unfolding = unfolds(placement.hardware.device, options)
    work = VaeWork(workload.frames, area, encoding, options.patch_convolutions, unfolding)
    return vae_values(model, work) * placement.dtype.itemsize


def vae_values(model: Model, work: VaeWork) -> int:
    spec = model.spec("vae")
    if isinstance(model.family, CountsItsVae):
        return model.family.vae_values(spec, work)
    last = [m for m in spec.skeleton.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)][-1]
    unfolded = UNFOLDED if work.frames > 1 else UNFOLDED // 3
    return (_VAE_AT_WORK + unfolded * work.unfolding) * work.frames * work.area * last.in_channels
