"""How long jobs report progress and learn of a cancel."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called as `progress(stage, done, total)`. It cancels the job by raising, and what it raises may be any
BaseException, so callers clean up in `finally`."""


def silent(stage: str, done: int, total: int) -> None:
    """The Progress that shows nothing."""
