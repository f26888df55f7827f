"""The memory that a VAE at work takes beyond its weights."""

import math

from torch import nn

from ..settings.workload import Workload
from .model import Model
from .placement import DevicePlacement

_VAE_AT_WORK = 6
"""Tensors of the decoder's last and largest shape that are alive at once."""


def vae_bytes(model: Model, workload: Workload, placement: DevicePlacement) -> int:
    convolutions = [m for m in model.spec("vae").skeleton.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)]
    area = math.prod(min(side, workload.vae_tile or side) for side in (workload.height, workload.width))
    return _VAE_AT_WORK * workload.frames * area * convolutions[-1].in_channels * placement.dtype.itemsize
