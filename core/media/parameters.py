"""How a sample was made, as the text that AUTOMATIC1111 puts in its pictures and that picture browsers read."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..report import printable
from ..settings.request import Request

PNG_KEY = "parameters"
MP4_KEY = "comment"


def parameters_text(prompt: str, negative: str, fields: Mapping[str, object]) -> str:
    """A field that is None is left out."""
    lines = [prompt]
    if negative:
        lines.append(f"Negative prompt: {negative}")
    lines.append(", ".join(f"{name}: {_quoted(str(value))}" for name, value in fields.items() if value is not None))
    return printable("\n".join(lines)).replace("\0", "")


def request_fields(request: Request) -> dict[str, object]:
    """Of a request with its defaults filled in."""
    return {
        "Steps": request.steps,
        "CFG scale": request.cfg,
        "Seed": request.seed,
        "Size": f"{request.width}x{request.height}",
        "Frames": None if request.frames == 1 else request.frames,
    }


def lora_field(loras: Iterable[tuple[Path, float]]) -> str | None:
    return ", ".join(f"{lora_name(file)}: {strength:g}" for file, strength in loras) or None


def lora_name(file: Path) -> str:
    """A run's files have its name in front, as every run's are called the same. No other folder is given away."""
    run = run_holding(file)
    return file.absolute().relative_to(run.parent).as_posix() if run else file.name


def run_holding(file: Path) -> Path | None:
    folder = file.absolute().parent
    folder = folder.parent if folder.name == "checkpoints" else folder
    return folder if (folder / "events.jsonl").exists() else None


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if re.search(r'[,:"\n]', value) else value
