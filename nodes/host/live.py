"""The run in progress: its events on their way to the page, and the page's requests on their way to it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...core.progress import Progress
from ...core.settings.declaring import filled_in
from ...core.settings.train import TrainSettings
from ...core.train.steering import Steering
from . import queue, results

if TYPE_CHECKING:
    from ...core.train.run.folder import Run

MESSAGE = "framekiln.train"
STAGE_MESSAGE = "framekiln.stage"
_STAGE_SECONDS = 0.5

steering = Steering()
_current: "Announcer | None" = None


class Announcer:
    """Tells every client of one run. `name` is the run name that was asked for."""

    def __init__(self, name: str, asked: TrainSettings, node: str | None, bar: Progress) -> None:
        job, _ = queue.executing() or (None, None)
        self._name, self._asked, self._bar = name, asked, bar
        self._sender = {"node": node, "prompt_id": job and job.id, "workflow": job and job.workflow}
        self._run: dict[str, Any] = {}
        self._started = False
        self._told = 0.0
        self.stage: dict[str, Any] | None = None
        """What comes before the start event, such as encoding and loading."""

    def progress(self, stage: str, done: int, total: int) -> None:
        if not self._started:
            before, self.stage = self.stage, self._sender | {"stage": stage, "done": done, "total": total}
            if not before or before["stage"] != stage or time.monotonic() > self._told + _STAGE_SECONDS:
                self._told = time.monotonic()
                queue.server().send_sync(STAGE_MESSAGE, self.stage)
        self._bar(stage, done, total)

    def found(self, run: "Run") -> None:
        """The run that the name has led to. Its record holds what the blank settings became."""
        if not self._run:
            self._run = {"run": run.folder.name, "id": run.identity()}
            used = SimpleNamespace(**vars(self._asked) | (run.recorded() or {}).get("settings", {}))
            results.update(runs={self._name: self._run}, defaults=filled_in(self._asked, used))

    def event(self, run: "Run", event: dict[str, Any]) -> None:
        if event["event"] == "start":
            self._started, self.stage = True, None
        self.found(run)
        queue.server().send_sync(MESSAGE, {"name": self._name, **self._sender, **self._run, "event": event})


@contextmanager
def announcing(name: str, asked: TrainSettings, node: str | None, bar: Progress) -> Iterator[Announcer]:
    global _current
    _current = announcer = Announcer(name, asked, node, bar)
    try:
        announcer.progress("Reading the data and the model", 0, 1)
        yield announcer
    finally:
        _current = None


def stage() -> dict[str, Any] | None:
    return announcer.stage if (announcer := _current) else None
