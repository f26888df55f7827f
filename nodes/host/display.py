"""Handing pictures and text to the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from comfy_api.latest import ui
from PIL import Image

from ...core.report import printable


def to_tensor(pictures: Sequence[Image.Image]) -> torch.Tensor:
    """An IMAGE."""
    return torch.from_numpy(np.stack([np.asarray(picture.convert("RGB")) for picture in pictures])).float() / 255


def from_tensor(image: torch.Tensor) -> Image.Image:
    """An IMAGE's first picture, on white if it has alpha."""
    picture = image[0].float().cpu().clamp(0, 1)
    if picture.shape[-1] == 4:
        picture = picture[..., :3] * picture[..., 3:] + 1 - picture[..., 3:]
    return Image.fromarray(picture.expand(-1, -1, 3).mul(255).round().byte().numpy())


def shown(report: str, image: torch.Tensor | None = None, **more: list[Any]) -> dict[str, Any]:
    """What the node shows, which is also what headless clients find in the history.

    With `defaults=[report.defaults]`, the widgets that stand at 0 say what they became.
    """
    pictures = ui.PreviewImage(image).as_dict() if image is not None else {}
    return {**pictures, "text": [printable(report)], **more}
