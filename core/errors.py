"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class KilnError(Exception):
    """A problem the user can fix. The message is one sentence that names the file, the cause and the remedy."""


def brief(error: BaseException) -> str:
    """A library's error, short enough to stand inside a sentence of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextmanager
def explained() -> Iterator[None]:
    """Around a whole command or node: failures of the machine become sentences too."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise KilnError(
            f"Cannot use {error.filename} ({error.strerror}): check the path and its permissions."
        ) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "can't allocate")):
            raise
        raise KilnError(
            "This job ran out of memory: lower the resolution, frames, batch size or VAE tile size, "
            "or quantize and offload the model."
        ) from error
