"""A run's folder: its settings, its log, its LoRAs, and the state from which it continues."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ..errors import KilnError
from ..files import PARTIAL_SUFFIX, unwritable, write_bytes, write_json
from ..weights.checkpoint import Checkpoint
from .settings import FREE_ON_RESUME, TrainSettings

FORMAT = 1

Event = dict[str, Any]
"""A line of the log. "event" is its kind and "step" the number of finished steps."""


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def lora(self) -> Path:
        return self.folder / "lora.safetensors"

    @property
    def _state(self) -> Path:
        """Safetensors inside. Another extension keeps it out of the host's list of LoRAs."""
        return self.folder / "resume.state"

    @property
    def _log(self) -> Path:
        return self.folder / "events.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step:06}.safetensors"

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
            for folder in (self.folder, self.checkpoint(0).parent):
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
            return {key: record[key] for key in ("format", "started", "model", "data")} | {
                "settings": {**record["settings"]}
            }
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise KilnError(f"{file} is damaged or is not a run's: restore it, or choose another run.") from error

    def claim(self, settings: TrainSettings, model: dict[str, str], data: str) -> str:
        """Record what is trained, refusing to continue something else. Returns the day on which the run began."""
        record = self.recorded()
        if record and (self._state.exists() or self.lora.exists()):
            if changes := list(_changes(record, settings, model, data)):
                raise KilnError(
                    f"{self.folder} was started with {' and '.join(changes)}: go back to that to continue it, "
                    "or choose another run."
                )
            if not self._state.exists():
                raise KilnError(
                    f"{self._state} is gone, so the run cannot continue: restore it, or choose another run."
                )
            if (step := self.saved_step()) > settings.steps:
                raise KilnError(
                    f"{self.folder} is already at step {step}: ask for at least that, or choose another run."
                )
        started = record["started"] if record else date.today().isoformat()
        record = {"format": FORMAT, "started": started, "model": model, "data": data, "settings": asdict(settings)}
        write_json(self.folder / "settings.json", record)
        return started

    def saved_step(self) -> int:
        return int(self._open_state().metadata["step"]) if self._state.exists() else 0

    def read_state(self) -> dict[str, Tensor]:
        state = self._open_state()
        return {key: state.read(key) for key in state.tensors}

    def write_state(self, step: int, tensors: dict[str, Tensor]) -> None:
        write_bytes(self._state, safetensors.torch.save(tensors, {"format": str(FORMAT), "step": str(step)}))

    def _open_state(self) -> Checkpoint:
        try:
            state = Checkpoint.open(self._state)
            int(state.metadata["step"])
        except (KilnError, KeyError, ValueError) as error:
            raise KilnError(
                f"{self._state} is damaged: restore it, or choose another run; the LoRAs are kept."
            ) from error
        return state

    def events(self) -> list[Event]:
        """A line that a kill cut short is passed over."""
        events = []
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and isinstance(event.get("step"), int):
                events.append(event)
        return events

    def rewind(self, step: int) -> None:
        """Forget the logged steps that were never saved, as they are about to be taken again."""
        write_bytes(self._log, b"".join(_line(event) for event in self.events() if event["step"] <= step))

    def log(self, event: Event) -> Event:
        try:
            with self._log.open("ab") as file:
                file.write(_line(event))
        except OSError as error:
            raise unwritable(self._log, error) from error
        return event


def run_for_data(folder: Path, data: str) -> Run:
    """The first of `folder`, `folder-2`, ... that is free or was started on this data."""
    run, number = Run(folder), 1
    while (record := run.recorded()) and record["data"] != data and run.saved_step():
        number += 1
        run = Run(folder.with_name(f"{folder.name}-{number}"))
    return run


def _changes(record: dict[str, Any], settings: TrainSettings, model: dict[str, str], data: str) -> Iterator[str]:
    """A setting that a run's release didn't have is taken to have had its default."""
    before = asdict(TrainSettings()) | record["settings"]
    for name, value in asdict(settings).items():
        if name not in FREE_ON_RESUME and before[name] != value:
            yield f"{name} {before[name]} (now {value})"
    if record["model"]["identity"] != model["identity"]:
        yield f"the model {record['model']['name']} (now {model['name']}, with other weights or LoRAs)"
    elif record["data"] != data:
        yield "other data (pictures, captions, resolution, batch size or encoders have changed)"


def _line(event: Event) -> bytes:
    return json.dumps(event, allow_nan=False).encode() + b"\n"
