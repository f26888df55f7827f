"""Which step `best.safetensors` is. `best.json` knows the file by its hash, and the log stands in if that is lost."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ...files import read_bytes
from ...held import HeldError
from ...report import Report
from .events import Event, comparable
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


@dataclass(frozen=True)
class Verdict:
    """Which checkpoint is best, and why. The step and what belongs to it are None if none is known to be."""

    reason: str
    held_out_files: int
    step: int | None = None
    file: str | None = None
    """Within the run."""
    validation_loss: float | None = None
    base_loss: float | None = None
    """Of step 0."""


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


def best_checkpoint(run: Run, events: Sequence[Event]) -> Verdict:
    files = len({content for _, content, _, held_out, *_ in read_rows(run.dataset_file) if held_out})
    losses = {event["step"]: event["validation_loss"] for event in comparable(events) if event["event"] == "validation"}
    if not (best := next(iter(_recorded(run)), None)):
        if files or losses:
            return Verdict("No checkpoint has been validated yet.", files)
        return Verdict("Nothing is held out: set a validation split, or judge by eye with Compare Checkpoints.", 0)
    file = run.best if current_best(run) == best else _twin(run, best)
    reason = _why(best, losses) + (f" {_luck(files)}" if 0 < files <= _FEW_FILES else "")
    name = run.relative(file) if file else None
    return Verdict(reason, files, best.step, name, best.validation_loss, losses.get(0))


def _why(best: Best, losses: dict[int, float]) -> str:
    loss, last = best.validation_loss, max(losses, default=0)
    why = f"Step {best.step} has the lowest loss on the held-out data, {loss:.4f}"
    if base := losses.get(0):
        why += f", {1 - loss / base:.1%} below the base model's" if loss < base else ", yet the base model's is lower"
    if last > best.step and loss:
        return f"{why}. By step {last} it is {losses[last] / loss - 1:.1%} higher, which may be overfitting."
    return f"{why}. It is the latest to be validated, so more steps may still help."


def _luck(held_out_files: int) -> str:
    files = "one held-out file" if held_out_files == 1 else f"{held_out_files} held-out files"
    return (
        f"The best step was chosen on only {files}, so it may be luck: compare the checkpoints by eye, "
        "or raise the validation split."
    )


def describe_best(run: Run, held_out_files: int, report: Report) -> None:
    name = run.best.name
    if best := current_best(run):
        report.note(f"{name} is step {best.step}, with a validation loss of {best.validation_loss:.4f}.")
        if held_out_files <= _FEW_FILES:
            report.note(_luck(held_out_files))
    elif recorded := _recorded(run):
        report.note(f"Step {recorded[0].step} was the best, but {name} is missing, damaged or another LoRA.")
    elif run.best.exists():
        report.note(f"{name} is kept, but the record of its validation loss is lost.")


def _recorded(run: Run) -> list[Best]:
    """Newest first."""
    return [Best(**row) for row in read_rows(run.best_file)]


def _from_log(run: Run) -> Best | None:
    """The log may have lost its end, so a file that names its step is believed."""
    validations = [event for event in comparable(run.events()) if event["event"] == "validation"]
    file = opened(run.best)
    if file and "ss_steps" in file.metadata:
        bests = [event for event in validations if str(event["step"]) == file.metadata["ss_steps"]]
    else:
        bests = [event for event in validations if event.get("best")]
    if not bests:
        return None
    step = bests[-1]["step"]
    return Best(step, bests[-1]["validation_loss"], file_hash(run.best if file else run.checkpoint(step)))
