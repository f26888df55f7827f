"""Waiting for a file that a virus scanner, a sync client or a loader has open, which on Windows keeps others out."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from .errors import KilnError

Result = TypeVar("Result")

PATIENCE_SECONDS = 3.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_USER_MAPPED_FILE = 1224
"""Windows' error for a file that is mapped into memory. Python makes it EINVAL."""


class HeldError(KilnError):
    """One file cannot be changed, though its folder takes others."""


def is_held(error: BaseException | None) -> bool:
    """Windows reports a file in use just as it does a lack of rights."""
    if not isinstance(error, OSError):
        return False
    busy = error.errno == errno.EBUSY or getattr(error, "winerror", None) == _USER_MAPPED_FILE
    return busy or isinstance(error, PermissionError)


class Patience:
    """Repeats an action while its file is held. It runs out once, so a thousand refusals take as long as one."""

    def __init__(self) -> None:
        self._spent = False

    def __call__(self, action: Callable[[], Result]) -> Result:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, _FIRST_PAUSE
        while True:
            try:
                return action()
            except OSError as error:
                if not is_held(error) or _is_final(error):
                    raise
                self._spent |= time.monotonic() >= deadline
                if self._spent:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def patiently(action: Callable[[], Result]) -> Result:
    return Patience()(action)


def _is_final(error: OSError) -> bool:
    """Waiting changes neither a file's mode, nor that it is a folder."""
    path = error.filename
    if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
        return False
    return os.path.isdir(path) or not os.access(path, os.R_OK)
