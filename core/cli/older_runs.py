"""The flags of a run that has no `command.json`, as far as its other files tell them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..settings.declaring import declared
from ..settings.model import TINY_MODELS
from ..settings.train import TrainSettings
from ..train.run.config import ONE_START, UNKNOWN
from .documents import read_table


def recorded_flags(folder: Path) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """As the fields of a `Reading`. PyTorch is not imported, as --comfyui may yet bring its own."""
    file = folder / "settings.json"
    notes: list[str] = []
    record = read_table(file, notes)
    try:
        settings, model = {**record["settings"]}, record["model"]["name"]
    except (KeyError, TypeError) as error:
        raise KilnError(f"{file} is damaged or is not a run's: restore it, or choose another run.") from error
    names = declared(TrainSettings).keys() - {"start_from", *ONE_START}
    flags = {name: value for name, value in settings.items() if name in names}
    flags |= {"preview": settings.get("preview_prompts"), **_dataset_flags(folder / "lora.safetensors")}
    unknown = {"source": "an earlier Framekiln recorded neither the dataset's place nor flags such as --resolution"}
    if model in TINY_MODELS:
        flags["model"] = model
    else:
        unknown["model"] = f"it recorded only the name {model}, and none of the encoders' files"
    if settings.get("start_from"):
        unknown["start_from"] = "it knows the LoRA that the run started from by its content alone"
    return flags | {UNKNOWN: unknown}, {}, notes


def _dataset_flags(lora: Path) -> dict[str, Any]:
    """From the LoRA's metadata, if that was stored."""
    with suppress(OSError, ValueError, LookupError, TypeError), lora.open("rb") as stream:
        length = min(int.from_bytes(stream.read(8), "little"), lora.stat().st_size)
        metadata = json.loads(stream.read(length))["__metadata__"]
        batch_size = json.loads(metadata["ss_datasets"])[0]["batch_size_per_device"]
        return {"batch_size": batch_size, "trigger_word": metadata.get("modelspec.trigger_phrase")}
    return {}
