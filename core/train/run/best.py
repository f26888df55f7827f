"""Which step `best.safetensors` is. `best.json` knows the file by its hash, and the log stands in if that is lost."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ...files import read_bytes
from ...held import HeldError
from ...report import Report
from .folder import Run
from .loras import file_hash, opened, write_lora
from .records import read_rows, write_rows

_FEW_FILES = 2


@dataclass(frozen=True)
class Best:
    step: int
    validation_loss: float
    sha256: str | None
    """Of the LoRA's tensors."""


def current_best(run: Run) -> Best | None:
    """Only if `best.safetensors` is there, and is that step."""
    found = file_hash(run.best)
    return next((best for best in _recorded(run) if found and best.sha256 == found), None)


def settle_best(run: Run, report: Report) -> Best | None:
    """The step to beat. Its record and its file are made good, if one is lost and the folder has what it takes."""
    if not _recorded(run) and (logged := _from_log(run)):
        write_rows(run.best_file, [asdict(logged)])
    current, newest = current_best(run), next(iter(_recorded(run)), None)
    if current and newest and (newest == current or newest.step > run.saved_step()):
        return current
    if newest and (twin := _twin(run, newest)):
        try:
            write_lora(run.best, read_bytes(twin), report, outdated=current is not None)
        except HeldError:
            report.note(f"{run.best.name} is in use or read-only, so the best LoRA is {run.relative(twin)}.")
        else:
            report.note(f"{run.best.name} was restored from {run.relative(twin)}.")
        return newest
    return current or newest


def _twin(run: Run, best: Best) -> Path | None:
    """Another file of the run that holds this LoRA."""
    files = (run.checkpoint(best.step), run.lora) if best.sha256 else ()
    return next((file for file in files if file_hash(file) == best.sha256), None)


def write_best(run: Run, best: Best, data: bytes, report: Report) -> None:
    """The record goes first and keeps the previous best, so that it knows the file wherever a kill falls."""
    previous = current_best(run)
    write_rows(run.best_file, [asdict(known) for known in (best, previous) if known])
    write_lora(run.best, data, report, outdated=previous is not None)


def describe_best(run: Run, held_out_files: int, report: Report) -> None:
    name = run.best.name
    if best := current_best(run):
        report.note(f"{name} is step {best.step}, with a validation loss of {best.validation_loss:.4f}.")
        if held_out_files <= _FEW_FILES:
            files = "one held-out file" if held_out_files == 1 else f"{held_out_files} held-out files"
            report.note(
                f"The best step was chosen on only {files}, so it may be luck: compare the checkpoints by eye, "
                "or raise the validation split."
            )
    elif recorded := _recorded(run):
        report.note(f"Step {recorded[0].step} was the best, but {name} is missing, damaged or another LoRA.")
    elif run.best.exists():
        report.note(f"{name} is kept, but the record of its validation loss is lost.")


def _recorded(run: Run) -> list[Best]:
    """Newest first."""
    return [Best(**row) for row in read_rows(run.best_file)]


def _from_log(run: Run) -> Best | None:
    """The log may have lost its end, so a file that names its step is believed."""
    validations = [event for event in run.events() if event["event"] == "validation"]
    file = opened(run.best)
    if file and "ss_steps" in file.metadata:
        bests = [event for event in validations if str(event["step"]) == file.metadata["ss_steps"]]
    else:
        bests = [event for event in validations if event.get("best")]
    if not bests:
        return None
    step = bests[-1]["step"]
    return Best(step, bests[-1]["validation_loss"], file_hash(run.best if file else run.checkpoint(step)))
