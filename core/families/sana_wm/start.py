"""The picture that a walk starts from."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...errors import KilnError
from ...model.base import Loaded
from ...settings.sana_wm import CELL, WorldSettings
from .camera.path import CameraPath
from .camera.rays import Track
from .latents import encode, to_model_space

_MOST_CROPPED = 16
"""How many times the video's area the picture may cover once it is scaled to fill it."""


@dataclass(frozen=True, eq=False)
class Start:
    latent: Tensor
    """[1, channels, 1, height, width] in model space, on the CPU."""
    half_width: tuple[float, float]
    """Half of the uncropped picture's width, in the video's pixels, as scaled along x and along y."""
    centre: tuple[float, float]
    """The uncropped picture's centre, in the video's pixels."""

    def track(self, camera: CameraPath) -> Track:
        spread = math.tan(math.radians(camera.fov) / 2)
        intrinsics = torch.tensor([*(half / spread for half in self.half_width), *self.centre]) / CELL
        return Track(camera.relative(), intrinsics.expand(len(camera), 4), *self.latent.shape[3:])


def check_picture(picture: Image.Image, settings: WorldSettings) -> None:
    wide, tall = picture.width * settings.height, picture.height * settings.width
    if not wide or not tall or max(wide / tall, tall / wide) > _MOST_CROPPED:
        raise KilnError(
            f"The start picture is {picture.width}x{picture.height}, too far in shape from the "
            f"{settings.width}x{settings.height} video: crop it or change the size."
        )


@torch.no_grad()
def encode_start(loaded: Loaded, picture: Image.Image, settings: WorldSettings) -> Start:
    """Scales the picture to fill the video and crops it around its centre. Needs "vae"."""
    from diffusers.pipelines.sana_wm.cam_utils import resize_and_center_crop

    check_picture(picture, settings)
    cropped, _, (width, height), (left, top) = resize_and_center_crop(
        picture.convert("RGB"), settings.height, settings.width
    )
    pixels = torch.from_numpy(np.array(cropped)).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    vae = loaded.nets["vae"]
    raw = encode(vae, pixels.to(loaded.device, loaded.dtype))
    half_width = (width / 2, picture.width * height / picture.height / 2)
    return Start(to_model_space(vae, raw).cpu(), half_width, (width / 2 - left, height / 2 - top))
