"""What a command shows: progress on standard error, and its result."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from ..report import one_line

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


@dataclass(frozen=True)
class CommandResult:
    text: str
    fields: dict[str, Any]
    """For --json."""
    status: int = 0


@dataclass
class _Log:
    """What the stages share, so that many short ones neither flood a log nor leave it empty."""

    due: float
    shown: set[str] = field(default_factory=set)
    """The stages that have had a line."""


class _LogLines:
    """Stands in for a bar where standard error is a file or a pipe, which would keep every redraw."""

    def __init__(self, label: str, done: int, total: int, log: _Log) -> None:
        self.n = done
        self._label = label
        self._first = done
        self._total = total
        self._log = log
        self._postfix = ""
        self._began = time.monotonic()

    def update(self, more: int) -> None:
        from tqdm import tqdm

        self.n += more
        now = time.monotonic()
        # The first figures show that the work is under way.
        is_news = self._label not in self._log.shown and (self._postfix or now >= self._began + _QUIET_SECONDS)
        if not is_news and not (now >= self._log.due and (more or self._log.shown)):
            return
        self._log.due = now + _LOG_SECONDS
        self._log.shown.add(self._label)
        details = {"ncols": 0, "prefix": self._label, "postfix": self._postfix, "initial": self._first}
        with suppress(OSError):  # Whatever reads the pipe may go away, which is no reason to stop.
            print(tqdm.format_meter(self.n, self._total, now - self._began, **details), file=sys.stderr, flush=True)

    def set_postfix_str(self, text: str, refresh: bool) -> None:
        self._postfix = text

    def close(self) -> None:
        """A finished line needs no wiping."""


class Bars:
    """A Progress with one bar per stage, or in a log a line now and then. Stages that end at once show nothing."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None
        self._log: _Log | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if stage != self._stage or done < self._bar.n:
            self._close()
            self._stage = stage
            label = one_line(stage)
            if sys.stderr.isatty():
                self._bar = tqdm(
                    desc=label, total=total, initial=done, delay=_QUIET_SECONDS, mininterval=0.5, leave=False
                )
            else:
                self._log = self._log or _Log(time.monotonic() + _LOG_SECONDS)
                self._bar = _LogLines(label, done, total, self._log)
        self._bar.update(done - self._bar.n)

    def annotate(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()
