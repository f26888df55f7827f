"""Writing files so that a crash or a full disk leaves the previous version in place."""

import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import KilnError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name beside `path`, which becomes `path` if the block succeeds.

    `durable` also survives a power cut, at the price of a disk flush; files that can be rebuilt go without.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if durable:
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def unwritable(path: Path, error: OSError) -> KilnError:
    remedy = "free some space or choose another folder"
    if isinstance(error, PermissionError):  # Windows also says this of a file that a loader still has open.
        remedy = "check its permissions, and close or unload whatever has it open"
    return KilnError(f"Cannot write {path} ({error.strerror or error}): {remedy}.")


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_bytes(path, (json.dumps(value, indent=1) + "\n").encode(), durable=durable)


def require_writable(folder: Path) -> None:
    """Find out before the work, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise unwritable(folder, error) from error


def unused_name(folder: Path, stem: str, suffix: str) -> Path:
    names = (folder / f"{stem}-{number:03}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
