"""A run's folder: its settings, its log, its LoRAs, and the state from which it continues."""

import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ...errors import KilnError
from ...files import PARTIAL_SUFFIX, unwritable, write_bytes, write_json
from ...paths import Roots
from ...report import Report
from ...settings.train import FREE_ON_RESUME, TrainSettings
from ...weights.checkpoint import Checkpoint

FORMAT = 1
WRITTEN_THROUGH = ("checkpoints", "previews", "tensorboard", "events.jsonl", "settings.json", "resume.state", ".lock")
"""The entries of a run that would lead elsewhere if they were links."""

Event = dict[str, Any]
"""A line of the log. "event" is its kind and "step" the number of finished steps."""


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def lora(self) -> Path:
        return self.folder / "lora.safetensors"

    @property
    def best(self) -> Path:
        """The LoRA with the lowest validation loss."""
        return self.folder / "best.safetensors"

    @property
    def plot(self) -> Path:
        return self.folder / "loss.png"

    @property
    def board(self) -> Path:
        return self.folder / "tensorboard"

    @property
    def _state(self) -> Path:
        """Safetensors inside. Another extension keeps it out of the host's list of LoRAs."""
        return self.folder / "resume.state"

    @property
    def _log(self) -> Path:
        return self.folder / "events.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step:06}.safetensors"

    def checkpoints(self) -> list[int]:
        names = (file.name for file in self.checkpoint(0).parent.glob("step-*"))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{6,})\.safetensors", name)))

    def preview(self, step: int, number: int, suffix: str) -> Path:
        return self.folder / "previews" / f"step-{step:06}-{number}{suffix}"

    def relative(self, file: Path) -> str:
        """As events name a file."""
        return file.relative_to(self.folder).as_posix()

    def require_no_links(self) -> None:
        """That lead out of the folder of runs."""
        roots = Roots([self.folder.parent], "choose another run name")
        for entry in ("", *WRITTEN_THROUGH):
            roots.check(self.folder / entry)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock if the process dies. Taking it also proves that the folder can be written."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.folder / ".lock", timeout=0, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise KilnError(
                f"{self.folder} is being trained by another process: wait, or choose another run."
            ) from None
        except OSError as error:
            raise unwritable(self.folder, error) from error
        try:
            for folder in (self.folder, self.checkpoint(0).parent, self.preview(0, 0, "").parent):
                for leftover in folder.glob(f".{'?' * 32}{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def recorded(self) -> dict[str, Any] | None:
        """What `settings.json` holds, or None for a new run."""
        file = self.folder / "settings.json"
        if not file.is_file():
            if self.lora.exists():
                raise KilnError(f"{self.lora} exists but is not part of a run: choose another run, so that it is kept.")
            return None
        try:
            record = json.loads(file.read_bytes())
            if record["format"] > FORMAT:
                raise KilnError(f"{file} was written by a newer Framekiln: update, or choose another run.")
            model = {**record["model"]} | {key: record["model"][key] for key in ("name", "identity")}
            return {
                "started": record["started"],
                "data": record["data"],
                "model": model,
                "settings": {**record["settings"]},
            }
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise KilnError(f"{file} is damaged or is not a run's: restore it, or choose another run.") from error

    def claim(self, settings: dict[str, Any], model: dict[str, str], data: str, report: Report) -> str:
        """Record what is trained, refusing to continue something else. Returns the day on which the run began."""
        record = self.recorded()
        if record and (self.saved_step() or self.lora.exists()):
            if changes := list(_changes(record, settings, model, data)):
                raise KilnError(
                    f"{self.folder} was started with {' and '.join(changes)}: go back to that to continue it, "
                    "or choose another run."
                )
            if not self._state.exists():
                raise KilnError(
                    f"{self._state} is gone, so the run cannot continue: restore it, or start a new run from its LoRA."
                )
            if (step := self.saved_step()) > settings["steps"]:
                raise KilnError(
                    f"{self.folder} is already at step {step}: ask for at least that, or choose another run."
                )
            if (before := record["model"].get("precision", model["precision"])) != model["precision"]:
                report.note(f"The run was trained in {before} so far, and goes on in {model['precision']}.")
        started = record["started"] if record else date.today().isoformat()
        record = {"format": FORMAT, "started": started, "model": model, "data": data, "settings": settings}
        write_json(self.folder / "settings.json", record)
        if not self._state.exists():
            self.write_state(0, {})  # So that a kill between the first LoRA and its state doesn't look like a loss.
        return started

    def saved_step(self) -> int:
        return int(self._open_state().metadata["step"]) if self._state.exists() else 0

    def lora_is_current(self) -> bool:
        """Whether the LoRA is the one that was saved with the state. A kill can leave a later one."""
        try:
            return Checkpoint.open(self.lora).digest == self._open_state().metadata.get("lora")
        except KilnError:
            return False

    def read_state(self) -> dict[str, Tensor]:
        state = self._open_state()
        tensors = {key: state.read(key) for key in state.tensors}
        if _checksum(tensors) != state.metadata.get("crc32"):
            raise self._damaged_state()
        return tensors

    def write_state(self, step: int, tensors: dict[str, Tensor], *, with_lora: bool = True) -> None:
        lora = Checkpoint.open(self.lora).digest if step and with_lora else ""
        metadata = {"format": str(FORMAT), "step": str(step), "crc32": _checksum(tensors), "lora": lora}
        write_bytes(self._state, safetensors.torch.save(tensors or {"empty": torch.zeros(1)}, metadata))

    def _damaged_state(self) -> KilnError:
        return KilnError(f"{self._state} is damaged: restore it, or start a new run from the LoRA, which is kept.")

    def _open_state(self) -> Checkpoint:
        try:
            state = Checkpoint.open(self._state)
            int(state.metadata["step"])
        except (KilnError, KeyError, ValueError) as error:
            raise self._damaged_state() from error
        return state

    def events(self) -> list[Event]:
        """A line that a kill cut short is passed over."""
        events = []
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            try:
                event = json.loads(line, parse_constant=int)  # int refuses NaN, which JSON does not have.
            except ValueError:
                continue
            if isinstance(event, dict) and isinstance(event.get("step"), int) and "event" in event:
                events.append(event)
        return events

    def last_logged(self) -> int:
        return self._log.stat().st_mtime_ns if self._log.exists() else 0

    def rewind(self, step: int) -> None:
        """Forget the logged steps that were never saved, as they are about to be taken again."""
        kept = [event for event in self.events() if event["step"] <= step] if step else []
        write_bytes(self._log, b"".join(map(_line, kept)))

    def log(self, event: Event) -> Event:
        try:
            with self._log.open("ab") as file:
                file.write(_line(event))
        except OSError as error:
            raise unwritable(self._log, error) from error
        return event


def series(folder: Path) -> Iterator[Run]:
    """`folder`, `folder-2`, and so on without end."""
    yield Run(folder)
    yield from (Run(folder.with_name(f"{folder.name}-{number}")) for number in itertools.count(2))


def run_for_data(folder: Path, data: str) -> Run:
    """The first of the series that is free or was started on this data."""
    return next(
        run
        for run in series(folder)
        if not (record := run.recorded()) or record["data"] == data or not run.saved_step()
    )


def best_validation(events: Iterable[Event]) -> Event | None:
    return next(reversed([event for event in events if event["event"] == "validation" and event.get("best")]), None)


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for key in sorted(tensors):
        total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(key.encode(), total))
    return str(total)


def _changes(record: dict[str, Any], settings: dict[str, Any], model: dict[str, str], data: str) -> Iterator[str]:
    """A setting that a run's release didn't have is taken to have had its default."""
    recorded = asdict(TrainSettings()) | record["settings"]
    for name, value in settings.items():
        if not FREE_ON_RESUME.fullmatch(name) and recorded[name] != value:
            was, now = ("unset" if side in (None, "") else side for side in (recorded[name], value))
            yield f"{name} {was} (now {now}{', counting all ranks' if name == 'accumulation' else ''})"
    if record["model"]["identity"] != model["identity"]:
        yield f"the model {record['model']['name']} (now {model['name']}, with other weights or LoRAs)"
    elif (before := record["model"].get("quantization", model["quantization"])) != model["quantization"]:
        yield f"quantization {before} (now {model['quantization']})"
    elif record["data"] != data:
        yield "other data (pictures, captions, resolution, batch size or encoders have changed)"


def _line(event: Event) -> bytes:
    return json.dumps(event, allow_nan=False).encode() + b"\n"
