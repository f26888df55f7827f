"""A new run beside an earlier one, from step 0 or from one of its checkpoints. The earlier run is only read."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import KilnError
from ...weights.checkpoint import Checkpoint
from ..choices import CHOICES
from .best import current_best
from .changes import Asked, Changes, changes_since
from .events import CHANGE, Event
from .folder import Run


@dataclass(frozen=True)
class Fork:
    parent: Run
    checkpoint: Path | None = None
    step: int = 0
    digest: str = ""
    """Of the checkpoint."""

    @classmethod
    def at(cls, checkpoint: Path) -> "Fork":
        """`checkpoint` may be any LoRA that a run has saved."""
        file = Checkpoint.open(checkpoint)
        path = Path(os.path.abspath(checkpoint))
        parent = Run.holding(path)
        if not parent.settings_file.is_file() or (step := _step_of(parent, path, file)) is None:
            raise KilnError(
                f"{checkpoint} is not a checkpoint in a run's folder: give it as start_from, to begin at step 0."
            )
        parent.recorded()
        return cls(parent, path, step, file.digest)

    def origin(self) -> dict[str, Any] | None:
        """For the new run's record."""
        return {"run": self.parent.folder.name, "step": self.step, "digest": self.digest} if self.checkpoint else None

    def inheritance(self, run: Run, asked: Asked) -> tuple[list[Event], Event, dict[str, Tensor]]:
        """What `run` begins with: the curve so far, the event that marks the fork, and a state if there is one."""
        changes = changes_since(self.parent, asked, self.step if self.checkpoint else None)
        parent = self.parent.folder.name
        if not self.checkpoint:
            return [], changes.event("fork", 0, 0, self._from_the_start(run, changes), run=parent), {}
        events = self._curve()
        state = {} if changes.obstacle else self._state()
        file = self.parent.relative(self.checkpoint)
        difference = f" and was trained with {changes}" if changes else ""
        start = "that run's optimizer state" if state else f"the weights of {file} and a fresh optimizer"
        message = (
            f"{run.folder.name} goes on from step {self.step} of {parent}, which is kept{difference}. It takes {start}."
        )
        number = sum(event["event"] == CHANGE for event in events)
        return events, changes.event("fork", self.step, number, message, run=parent, checkpoint=file), state

    def _from_the_start(self, run: Run, changes: Changes) -> str:
        instead = changes.obstacle or "on_change set to continue goes on from a run's last step instead"
        return (
            f"{self.parent.folder.name} was trained with {changes} and is kept, so this run is {run.folder.name}. "
            f"It starts at step 0: {instead}, and fork_from takes a new run on from a checkpoint."
        )

    def _curve(self) -> list[Event]:
        """Without what names the parent's files. The fork validates its first step itself."""
        events = []
        for event in self.parent.events():
            kind, step = event["event"], event["step"]
            if kind in ("step", "skipped", CHOICES) and step <= self.step:
                events.append(event)
            elif kind in ("validation", CHANGE) and step < self.step:
                events.append({name: value for name, value in event.items() if name not in ("best", "file")})
        return events

    def _state(self) -> dict[str, Tensor]:
        """A run keeps that of its last save only. A fork is also the way on when that is damaged."""
        with suppress(KilnError):
            if (state := self.parent.state()) and (state.step, state.lora) == (self.step, self.digest):
                return state.read()
        return {}


def _step_of(run: Run, path: Path, file: Checkpoint) -> int | None:
    if step := next((step for step in run.checkpoints() if run.checkpoint(step) == path), None):
        return step
    if (stored := file.metadata.get("ss_steps", "")).isdecimal() and "framekiln.format" in file.metadata:
        return int(stored)
    if path == run.best and (best := current_best(run)):
        return best.step
    return run.saved_step() if path == run.lora and run.lora_is_current() else None
