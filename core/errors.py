"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class KilnError(Exception):
    """A problem the user can fix. The message is one sentence that names the file, the cause and the remedy."""


def brief(error: BaseException) -> str:
    """A library's error, short enough to stand inside a sentence of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def is_out_of_memory(error: BaseException) -> bool:
    """Of the GPU or of RAM. PyTorch's CPU allocator, cuBLAS, cuDNN and Triton raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate", "not enough memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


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
        if not is_out_of_memory(error):
            raise
        raise KilnError(
            "This job ran out of memory: lower the resolution, frames, batch size or VAE tile size, "
            "or quantize and offload the model."
        ) from error
