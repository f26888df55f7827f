"""`command.json`: all that a run was asked to do, under the names of the command line's flags."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...files import read_bytes, write_bytes
from ...settings.dataset import DatasetOptions
from ...settings.declaring import declared
from ...settings.train import TrainSettings

FORMAT = 1
FILE = "command.json"
DATASET = "dataset"
"""The table that holds `DatasetOptions.config_keys`."""
UNKNOWN = "unknown"
"""The table of what the file lacks: by the flag that would give it, the reason."""

ONE_START = ("run", "device", "prune", "on_change", "fork_from")
"""These flags belong to one start of a run, so its file leaves them out."""


def write_config(
    folder: Path,
    dataset: DatasetOptions | None,
    settings: TrainSettings,
    others: Mapping[str, Any],
    unknown: Mapping[str, str] | None = None,
) -> None:
    """`others` are the flags of the model and the cache. A null follows the model, as a flag that is left out does."""
    source = {"source": dataset.source, **flags_of(dataset), DATASET: dict(dataset.config_keys)} if dataset else {}
    training = flags_of(settings) | {"preview": settings.preview_prompts}
    if settings.epochs:
        training["steps"] = None
    flags = {key: _portable(value) for key, value in {**others, **training, **source}.items() if key not in ONE_START}
    document = {"format": FORMAT, **({UNKNOWN: unknown} if unknown else {}), **flags}
    text = json.dumps(document, indent=1, ensure_ascii=False) + "\n"
    # What an undecodable file name leaves in a path is written as JSON's own escape.
    data = text.encode(errors="backslashreplace")
    if not (file := folder / FILE).is_file() or read_bytes(file) != data:
        write_bytes(file, data)


def flags_of(settings: Any) -> dict[str, Any]:
    kind: Any = type(settings)
    return {about.public: getattr(settings, name) for name, about in declared(kind).items()}


def lacks(unknown: Mapping[str, str]) -> str:
    """In words."""
    return "; ".join(f"{flag_name(key)}, as {str(why)[:300]}" for key, why in unknown.items())


def flag_name(key: str) -> str:
    return "SOURCE" if key == "source" else f"--{key[:60]}".replace("_", "-")


def _portable(value: Any) -> Any:
    """Whole paths, so that the file works from any folder. A name in ComfyUI's model folders stays a name."""
    if isinstance(value, list | tuple):
        return [_portable(each) for each in value]
    if isinstance(value, Path):
        return str(value.absolute() if os.path.exists(value) else value)
    return value
