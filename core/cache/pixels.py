"""An item's pixels and loss weights, as tensors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.pixels import load_mask, load_pixels
from ..data.types import Item
from .encoders import Encoders, Tensors


def item_pixels(item: Item, flipped: bool) -> Tensor:
    """uint8 [frames, height, width, 3]."""
    return torch.from_numpy(np.array(load_pixels(item)[:, :, :: -1 if flipped else 1]))


def mask_entry(encoders: Encoders, item: Item, flipped: bool) -> Tensors:
    """Loss weights, one per latent cell."""
    mask = torch.from_numpy(np.array(load_mask(item))).float()[None] / 255
    cells = encoders.latent_shape(1, *mask.shape[1:])[2:]
    return {"weights": functional.adaptive_avg_pool2d(mask.flip(-1) if flipped else mask, cells)[0]}
