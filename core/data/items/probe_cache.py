"""Remembering what was read from each file, so that an unchanged one is not opened again."""

import hashlib
import json
import os
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import chardet
import PIL

from ...errors import KilnError
from ...files import write_bytes
from ...held import Patience
from ...media.limits import Unusable
from ...progress import Progress
from ...threads import for_each
from ..sources.scan import File, wait_for_clock

FORMAT = 3
# What decodes, and to how many frames, can change with the decoders.
_VERSION = f"{FORMAT} pillow {PIL.__version__} av {av.__version__} chardet {chardet.__version__}"

Reader = Callable[[str, Callable[[], None]], tuple[Any, ...]]


class ProbeCache:
    """Results by kind and path, each with the stamp that its file had. Without a folder, nothing outlives it."""

    def __init__(self, folder: Path | None, source: Path, purpose: str = "") -> None:
        """Each `purpose` has a file of its own, so that none has to parse the others' results."""
        key = hashlib.sha256(os.fsencode(source) + purpose.encode()).hexdigest()[:32]
        self._path = folder and folder / f"{key}.json"
        self._kinds: dict[str, dict[str, list[Any]]] = _load(self._path) if self._path else {}
        self._changed = False

    def read(self, kind: str, files: Iterable[File], reader: Reader, progress: Progress) -> dict[str, Any]:
        """For each file's path, the fields that `reader` returns, or a string that says why it is unusable."""
        known = self._kinds.setdefault(kind, {})
        results: dict[str, Any] = {}
        unknown: dict[str, File] = {}
        for file in files:
            entry = known.get(file.path)
            if file.problem:
                results[file.path] = file.problem
            elif entry and entry[0] == file.stamp:
                results[file.path] = entry[1]
            else:
                unknown[file.path] = file

        patience = Patience()

        def work(file: File, checkpoint: Callable[[], None]) -> None:
            try:
                results[file.path] = patience(lambda: reader(file.path, checkpoint))
            except Unusable as error:
                results[file.path] = str(error)
            except OSError as error:
                # A locked file or a dropped network drive may be back next time.
                results[file.path] = f"unreadable: {error.strerror or error}"
                return
            known[file.path] = [file.stamp, results[file.path]]
            self._changed = True

        wait_for_clock(unknown.values())
        for_each(list(unknown.values()), work, f"Reading {kind}", progress)
        return results

    def save(self, present: Container[str]) -> None:
        """Store the results for the files that are still `present`."""
        if not (self._path and self._changed):
            return
        kinds = {
            kind: {path: entry for path, entry in known.items() if path in present}
            for kind, known in self._kinds.items()
        }
        body = json.dumps(kinds, separators=(",", ":")).encode()
        with suppress(KilnError):
            write_bytes(self._path, _header(body) + body + b"}", durable=False)


def _header(body: bytes) -> bytes:
    return f'{{"version":"{_VERSION}","sha256":"{hashlib.sha256(body).hexdigest()}","files":'.encode()


def _load(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        data = path.read_bytes()
        body = data[len(_header(b"")) : -1]
        if data.startswith(_header(body)):
            return json.loads(body)
    return {}
