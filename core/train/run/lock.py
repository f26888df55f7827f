"""Holding a run's folder for one trainer, and finding it again if it is moved meanwhile."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ...errors import KilnError
from ...files import PARTIAL_SUFFIX, unwritable
from .folder import LOCK, Run

_WAIT_SECONDS = 1.0
"""On Windows, a scanner that has the lock file open looks like another trainer."""


class HeldRun:
    def __init__(self, run: Run) -> None:
        self._first = run
        self._run = run
        self._lock = (run.folder / LOCK).stat()

    def find(self) -> Run:
        """The run, wherever it is now. The open lock file moves with it."""
        if (self._run.folder / LOCK).exists() or self._run.settings_file.exists():
            return self._run
        for path in (Path(file.path) for file in psutil.Process().open_files()):
            with suppress(OSError):
                if os.path.samestat(path.stat(), self._lock):
                    self._run = Run(path.parent)
                    return self._run
        raise KilnError(
            f"{self._run.folder} was deleted or moved to another disk during training, so training stopped: "
            "start again, or continue the moved run from its last save."
        )

    def require_in_place(self) -> None:
        if (run := self.find()) != self._first:
            raise KilnError(
                f"{self._first.folder} was moved to {run.folder} during training, so the run was saved there and "
                "stopped: continue it under that name, or move it back."
            )


@contextmanager
def locked(run: Run) -> Iterator[HeldRun]:
    """The system releases the lock if the process dies. Taking it also proves that the folder can be written."""
    lock = FileLock(run.folder / LOCK, timeout=_WAIT_SECONDS, thread_local=False)
    try:
        run.folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise KilnError(f"{run.folder} is being trained by another process: wait, or choose another run.") from None
    except OSError as error:
        raise unwritable(run.folder, error) from error
    try:
        for folder in (run.folder, run.checkpoint(0).parent, run.preview(0, 0, "").parent):
            for leftover in folder.glob(f".{'?' * 32}{PARTIAL_SUFFIX}"):
                with suppress(OSError):  # The next start tries again.
                    leftover.unlink()
        yield HeldRun(run)
    finally:
        lock.release()
