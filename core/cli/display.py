"""What a command shows: progress on standard error, and its result."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass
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


class _LogLines:
    """Stands in for a bar where standard error is a file or a pipe, which would keep every redraw."""

    def __init__(self, label: str, done: int, total: int) -> None:
        self.n = done
        self._label = label
        self._first = done
        self._total = total
        self._postfix = ""
        self._began = time.monotonic()
        self._due = self._began + _QUIET_SECONDS

    def update(self, more: int) -> None:
        from tqdm import tqdm

        self.n += more
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _LOG_SECONDS
        details = {"ncols": 0, "prefix": self._label, "postfix": self._postfix, "initial": self._first}
        with suppress(OSError):  # Whatever reads the pipe may go away, which is no reason to stop.
            print(tqdm.format_meter(self.n, self._total, now - self._began, **details), file=sys.stderr, flush=True)

    def set_postfix_str(self, text: str, refresh: bool) -> None:
        if not self._postfix:  # The first figures show that the work is under way.
            self._due = 0
        self._postfix = text

    def close(self) -> None:
        """A finished line needs no wiping."""


class Bars:
    """A Progress with one bar per stage, or in a log a line now and then. Stages that end at once show nothing."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None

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
                self._bar = _LogLines(label, done, total)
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
