"""What goes into each kind of entry. The builder and the check both come through here."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.pixels import load_mask, load_pixels
from ..data.types import Item
from ..model import vae
from ..model.base import Loaded, Tensors
from ..model.model import Model
from ..settings.model import VaeOptions


def item_pixels(item: Item, flipped: bool) -> Tensor:
    """uint8 [frames, height, width, 3]."""
    return torch.from_numpy(np.array(load_pixels(item)[:, :, :: -1 if flipped else 1]))


def latent_entry(model: Model, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensors:
    """A 16-bit VAE's latent is kept in fp16, which holds more digits than it computed."""
    latent = vae.encode(model, loaded, vae.to_signed(pixels), options)[0]
    return {"latent": latent if loaded.dtype == torch.float32 else latent.half()}


def text_entry(model: Model, loaded: Loaded, text: str) -> Tensors:
    return compact(model.family.encode_text(loaded, text))


def start_entry(model: Model, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensors:
    """The latent keeps its precision, like any other."""
    tensors = vae.encode_start(model, loaded, vae.to_signed(pixels[:1]), options)
    return compact(tensors) | {"start_latent": tensors["start_latent"]}


def mask_entry(model: Model, item: Item, flipped: bool) -> Tensors:
    """Loss weights, one per latent cell."""
    mask = torch.from_numpy(np.array(load_mask(item))).float()[None] / 255
    cells = model.family.latent_shape(model.spec("vae"), 1, *mask.shape[1:])[2:]
    return {"weights": functional.adaptive_avg_pool2d(mask.flip(-1) if flipped else mask, cells)[0]}


def compact(tensors: Tensors) -> Tensors:
    """Encoder states in bf16, which loses nothing of an encoder that ran in it. Token ids stay integers."""
    return {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
