"""Writing files so that a crash or a full disk leaves the previous version in place."""

import errno
import itertools
import json
import os
import platform
import shutil
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import KilnError
from .held import HeldError, Patience, is_held, patiently

PARTIAL_SUFFIX = ".partial"

_MACHINE = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name beside `path`, which becomes `path` if the block succeeds.

    `durable` also survives a power cut, at the price of a disk flush; files that can be rebuilt go without.
    """
    with partial_beside(path) as partial:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if durable:
                with patiently(lambda: partial.open("rb+")) as written:
                    os.fsync(written.fileno())
            change(path, lambda: partial.replace(path))
        except OSError as error:
            raise unwritable(path, error) from error


@contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """A temporary name that `sweep_partials` knows. What still has it afterwards is deleted."""
    partial = path.with_name(f".{_MACHINE}{os.getpid():08x}{uuid.uuid4().hex[16:]}{PARTIAL_SUFFIX}")
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def change(path: Path, action: Callable[[], object], patience: Patience | None = None) -> None:
    """Rename, delete or add to `path`, waiting while another program holds it. Raises `HeldError` if that lasts."""
    try:
        (patience or Patience())(action)
    except OSError as error:
        refusal = unwritable(path, error)
        raise (HeldError(*refusal.args) if is_held(error) else refusal) from error


def delete(path: Path, patience: Patience | None = None) -> None:
    change(path, lambda: path.unlink(missing_ok=True), patience)


def read_bytes(path: Path) -> bytes:
    return patiently(path.read_bytes)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Deleted afterwards, but for a file that stays held."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        try:
            patiently(lambda: shutil.rmtree(folder))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)


def sweep_partials(folder: Path) -> None:
    """Delete what `replacing` left there in a process that was killed. Another machine's is given a day."""
    import psutil

    for partial in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        machine = partial.name[1:9]
        process = int(partial.name[9:17], 16)
        with suppress(OSError):
            killed = machine == _MACHINE and not psutil.pid_exists(process)
            if killed or time.time() - partial.lstat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def unwritable(path: Path, error: OSError) -> KilnError:
    remedy = "free some space or choose another folder"
    if error.errno in (errno.EEXIST, errno.ENOTDIR, errno.ELOOP):
        remedy = "a file or a broken link stands where a folder is needed, so choose another folder"
    elif error.errno == errno.EISDIR:
        remedy = "move the folder of that name away"
    elif is_held(error):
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
