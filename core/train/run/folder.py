"""A run's folder: where its files lie, and reading them."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...files import change, read_bytes, write_bytes
from ...held import Patience
from ...paths import Roots
from ...weights.checkpoint import Checkpoint
from ...weights.lora_checks import fails_its_hash
from .events import CHANGE, Event, from_line, to_line
from .state import State

FORMAT = 1
LOCK = ".lock"
WRITTEN_THROUGH = (
    *("checkpoints", "previews", "tensorboard"),
    *("events.jsonl", "settings.json", "dataset.json", "best.json", "resume.state", LOCK),
)
"""The entries of a run that would lead elsewhere if they were links."""


@dataclass(frozen=True)
class Run:
    folder: Path
    fork_of: str | None = field(default=None, compare=False)
    """The run name that was asked for, if that led here because it holds other settings or data."""

    @classmethod
    def holding(cls, lora: Path) -> "Run":
        """The folder that would be this LoRA's run."""
        above = cls(lora.parent.parent)
        return above if above.checkpoint(0).parent == lora.parent else cls(lora.parent)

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
    def settings_file(self) -> Path:
        return self.folder / "settings.json"

    @property
    def dataset_file(self) -> Path:
        return self.folder / "dataset.json"

    @property
    def best_file(self) -> Path:
        return self.folder / "best.json"

    @property
    def state_file(self) -> Path:
        """Safetensors inside. Another extension keeps it out of the host's list of LoRAs."""
        return self.folder / "resume.state"

    @property
    def log_file(self) -> Path:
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

    def work(self) -> Path | None:
        """A file that a new run here would destroy. None if nothing was ever saved."""
        for file in (self.lora, self.best, *map(self.checkpoint, self.checkpoints())):
            if file.exists():
                return file
        if state := self.state():
            return self.state_file if state.step else None
        if any(event["step"] for event in self.events()):
            return self.log_file
        return next(self.preview(0, 0, "").parent.glob("step-*"), None)

    def recorded(self) -> dict[str, Any] | None:
        """What `settings.json` holds, or None for a new run."""
        file = self.settings_file
        if not file.is_file():
            if work := self.work():
                raise KilnError(
                    f"{work} is not part of a run, as {file} is missing: restore that, or choose another run."
                )
            return None
        try:
            record = json.loads(read_bytes(file))
            if record["format"] > FORMAT:
                raise KilnError(f"{file} was written by a newer Framekiln: update, or choose another run.")
            texts = (record["started"], record["data"], record["model"]["name"], record["model"]["identity"])
            if not all(isinstance(text, str) for text in (*texts, record.get("id", ""))):
                raise TypeError(texts)
            if not _has_sound_history(record):
                raise ValueError(record)
            return {**record, "settings": {**record["settings"]}}
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise KilnError(f"{file} is damaged or is not a run's: restore it, or choose another run.") from error

    def identity(self) -> str | None:
        """It lasts as long as the run, and a new run of the same name has another. None if no record can be read."""
        try:
            record = self.recorded()
        except KilnError:
            return None
        if record is None:
            return None
        # The first release drew no id. The hash is written down as one when the run next continues.
        return record.get("id") or hashlib.sha256(json.dumps([self.folder.name, record]).encode()).hexdigest()[:32]

    def state(self) -> State | None:
        return State.open(self.state_file, self.lora) if self.state_file.exists() else None

    def saved_step(self) -> int:
        return state.step if (state := self.state()) else 0

    def newest_lora(self) -> Path:
        """`lora`, or the checkpoint that stands in for it because it was held at the last save."""
        state = self.state()
        stand_in = self.checkpoint(state.step) if state and not state.lora else None
        return stand_in if stand_in and stand_in.exists() else self.lora

    def lora_is_current(self) -> bool:
        """Whether the LoRA is whole, and the one that was saved with the state. A kill can leave a later one."""
        try:
            state, lora = self.state(), Checkpoint.open(self.lora)
            return state is not None and lora.digest == state.lora and not fails_its_hash(lora)
        except KilnError:
            return False

    def events(self) -> list[Event]:
        """Damaged lines are passed over."""
        lines = read_bytes(self.log_file).splitlines() if self.log_file.exists() else []
        return list(filter(None, map(from_line, lines)))

    def last_logged(self) -> int:
        return self.log_file.stat().st_mtime_ns if self.log_file.exists() else 0

    def rewind(self, step: int) -> list[Event]:
        """Forget the logged steps that were never saved, as they are about to be taken again. Returns what is left."""
        kept = [event for event in self.events() if event["step"] <= step and (step or event["event"] == CHANGE)]
        self.rewrite_log(kept)
        return kept

    def rewrite_log(self, events: list[Event]) -> None:
        write_bytes(self.log_file, b"".join(map(to_line, events)))

    def log(self, *events: Event, patience: Patience | None = None) -> None:
        def append() -> None:
            with self.log_file.open("ab") as file:
                file.write(b"".join(map(to_line, events)))

        change(self.log_file, append, patience)


def _has_sound_history(record: dict[str, Any]) -> bool:
    origin = record.get("origin") or {"step": 0, "digest": ""}
    steps = (origin["step"], record.get("finished_at") or 0)
    marks = [from_line(to_line(mark)) for mark in record.get("changes", [])]
    return all(type(step) is int and step >= 0 for step in steps) and all(m and m["event"] == CHANGE for m in marks)
