"""Which file a user means by a run or a path, and what to call its export."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import KilnError
from ..train.run.folder import Run

BEST = "best"

_LONGEST_PART = 24
_NAMELESS = re.compile(r"adapter_model|pytorch_lora_weights")


def pick_lora(path: Path, checkpoint: str | None = None) -> Path:
    """A run's folder stands for its newest LoRA, or for `checkpoint`: a step or `BEST`."""
    run = Run(path)
    if not path.exists():
        raise KilnError(f"{path.absolute()} does not exist: give a LoRA file or a run's folder.")
    if not (path.is_dir() and (run.settings_file.is_file() or run.lora.is_file())):
        if checkpoint:
            raise KilnError(f"{path} is not a run's folder, so it has no checkpoints: give the run, or leave it out.")
        return path
    files = {BEST: run.best, **{str(step): run.checkpoint(step) for step in run.checkpoints()}}
    saved = [name for name, file in files.items() if file.is_file()]
    file = files.get(checkpoint.lstrip("0")) if checkpoint else run.newest_lora()
    if file is None or not file.is_file():
        remedy = f"choose the checkpoint {', '.join(saved)}" if saved else "train it until it saves one"
        raise KilnError(f"The run {path} has no {f'checkpoint {checkpoint[:40]}' if checkpoint else 'LoRA'}: {remedy}.")
    return file


def name_of(path: Path) -> str:
    """A run's files are called after the run, and those that PEFT named after their folder."""
    path = path.absolute()
    if path.is_dir():
        return path.resolve().name
    folder = path.parent.resolve()
    if path.name == Run(folder).lora.name or _NAMELESS.fullmatch(path.stem):
        return folder.name
    run = Run(folder.parent if folder.name == Run(folder).checkpoint(0).parent.name else folder)
    return f"{run.folder.name}-{path.stem}" if run.settings_file.is_file() and _is_of(run, path) else path.stem


def merge_name(paths: Iterable[Path]) -> str:
    return "merge-" + "-".join(name_of(path)[:_LONGEST_PART].strip(". ") for path in paths)


def _is_of(run: Run, path: Path) -> bool:
    return path.name in (file.name for file in (run.best, *map(run.checkpoint, run.checkpoints())))
