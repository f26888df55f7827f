"""Writing samples."""

from pathlib import Path

from torch import Tensor

from ..files import sweep_partials, unused_name
from ..media.charts import save_png, to_image
from ..media.writer import write_mp4


def save_all(pixels: Tensor, folder: Path, stem: str, fps: int) -> list[Path]:
    """A PNG or an MP4 for each of [batch, frames, height, width, 3], under names that are not yet taken."""
    sweep_partials(folder)
    files = []
    for frames in pixels:
        files.append(unused_name(folder, stem, ".png" if len(frames) == 1 else ".mp4"))
        if len(frames) == 1:
            save_png(files[-1], to_image(frames[0]))
        else:
            write_mp4(files[-1], frames.mul(255).round().byte().numpy(), fps)
    return files
