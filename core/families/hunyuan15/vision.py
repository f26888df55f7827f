"""A start frame as SigLIP sees it in ComfyUI."""

from torch import Tensor
from torch.nn import functional


def preprocess(frames: Tensor, side: int) -> Tensor:
    """[batch, 3, height, width] in -1..1: scale to cover a square, crop its centre, round to 8 bits."""
    height, width = frames.shape[-2:]
    levels = (frames.float() + 1) * 127.5
    if (height, width) != (side, side):
        size = [round(side / min(height, width) * extent) for extent in (height, width)]
        top, left = ((extent - side) // 2 for extent in size)
        levels = functional.interpolate(levels, size, mode="bicubic", antialias=True)
        levels = levels[..., top : top + side, left : left + side]
    return levels.clamp(0, 255).round() / 127.5 - 1
