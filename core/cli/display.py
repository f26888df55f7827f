"""What a command shows: progress on standard error, and its result."""

import sys
from dataclasses import dataclass
from typing import Any, Self

from ..report import one_line


@dataclass(frozen=True)
class CommandResult:
    text: str
    fields: dict[str, Any]
    """For --json."""
    status: int = 0


class Bars:
    """A Progress with one bar per stage. Stages that end within a second show none."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if stage != self._stage or done < self._bar.n:
            self._close()
            self._stage = stage
            pause = 0.5 if sys.stderr.isatty() else 30  # A log file keeps every redraw.
            label = one_line(stage)
            self._bar = tqdm(desc=label, total=total, initial=done, delay=2 * pause, mininterval=pause, leave=False)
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
