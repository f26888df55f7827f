"""An item's pixels and loss weights, as tensors."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.pixels import load_mask, load_pixels, reference_items
from ..data.types import Item
from .encoders import Encoders, Given, Tensors


def item_pixels(item: Item, flipped: bool) -> Tensor:
    """uint8 [frames, height, width, 3]."""
    return torch.from_numpy(np.array(load_pixels(item)[:, :, :: -1 if flipped else 1]))


def given_pictures(item: Item, flipped: bool, start: bool) -> Given:
    first = item_pixels(replace(item, frames=1), flipped) if start else None
    references = tuple(item_pixels(reference, flipped) for reference in reference_items(item))
    return Given(item.frames, item.bucket[1], item.bucket[0], first, references)


def mask_entry(encoders: Encoders, item: Item, flipped: bool) -> Tensors:
    """Loss weights, one per latent cell."""
    mask = torch.from_numpy(np.array(load_mask(item))).float()[None] / 255
    cells = encoders.latent_shape(1, *mask.shape[1:])[2:]
    return {"weights": functional.adaptive_avg_pool2d(mask.flip(-1) if flipped else mask, cells)[0]}
