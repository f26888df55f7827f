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
    files = []
    for row, frames in enumerate(pixels):
        files.append(unused_name(folder, f"seed-{request.seed}", ".png" if len(frames) == 1 else ".mp4"))
        parameters = _parameters(model, request.filled(model.defaults), row)
        if len(frames) == 1:
            save_png(files[-1], to_image(frames[0]), parameters)
        else:
            write_mp4(files[-1], frames.mul(255).round().byte().numpy(), model.defaults.fps, parameters)
    return files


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
