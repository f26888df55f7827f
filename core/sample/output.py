"""Writing samples."""

from pathlib import Path

from torch import Tensor

from ..files import sweep_partials, unused_name
from ..media.charts import save_png, to_image
from ..media.parameters import lora_field, parameters_text, request_fields
from ..media.writer import write_mp4
from ..model.model import Model
from ..settings.request import Request


def save_all(pixels: Tensor, folder: Path, model: Model, request: Request) -> list[Path]:
    """A PNG or an MP4 for each of [batch, frames, height, width, 3], under names that are not yet taken."""
    sweep_partials(folder)
    request = request.filled(model.defaults)
    return [
        save_frames(frames, folder, f"seed-{request.seed}", model.defaults.fps, _parameters(model, request, row))
        for row, frames in enumerate(pixels)
    ]


def save_frames(frames: Tensor, folder: Path, stem: str, fps: int, parameters: str = "") -> Path:
    file = unused_name(folder, stem, ".png" if len(frames) == 1 else ".mp4")
    if len(frames) == 1:
        save_png(file, to_image(frames[0]), parameters)
    else:
        write_mp4(file, frames.mul(255).round().byte().numpy(), fps, parameters)
    return file


def _parameters(model: Model, request: Request, row: int) -> str:
    fields = request_fields(request) | {
        "Sampler": request.solver,
        "Shift": request.shift,
        "Model": model.name,
        "LoRAs": lora_field((lora.path, lora.strength) for lora in model.loras),
        "Step cache": model.step_cache and model.step_cache.method,
    }
    if request.batch > 1:
        fields |= {"Batch size": request.batch, "Batch pos": row}
    return parameters_text(request.prompt, request.negative, fields)
