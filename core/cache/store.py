"""Tensors on disk under content keys. Entries are written by rename, so builders can share a store and be killed."""

import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import KilnError
from ..files import PARTIAL_SUFFIX, delete, read_bytes, replacing
from ..held import HeldError, Patience
from ..report import Report

FORMAT = "1"
KINDS = ("latents", "text", "start", "mask", "sound")

_ENTRY = re.compile(r"[0-9a-f]{40}\.safetensors")
_PARTIAL = re.compile(r"\.[0-9a-f]{32}" + re.escape(PARTIAL_SUFFIX))
_ABANDONED_SECONDS = 3600
_LAYOUT_SUM = "layout_crc32"
_MOST_HEADER_BYTES = 1 << 20
_DAMAGE = (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError)


def key_for(kind: str, *facts: object) -> str:
    """`facts` must cover everything that determines the entry's values."""
    return f"{kind}/{hashlib.sha256(json.dumps([FORMAT, kind, *facts]).encode()).hexdigest()[:40]}"


class DamagedEntryError(KilnError):
    """An entry is missing or fails its checksum."""


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, key: str) -> str:
        return f"{self.folder}{os.sep}{key.replace('/', os.sep)}.safetensors"

    def write(self, key: str, tensors: dict[str, Tensor]) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise FloatingPointError(key)
        plain = safetensors.torch.save(tensors)
        body = _body(plain)
        # The file's time is set to a past second that the header names. While the two agree nobody has touched the
        # file, and `has` need not read it. An even second survives FAT's clock.
        seal = int(time.time()) // 2 * 2 - 2
        metadata = {"format": FORMAT, "crc32": str(zlib.crc32(body)), "bytes": str(len(body)), "seal": str(seal)}
        metadata[_LAYOUT_SUM] = _layout_sum(_header(plain))
        with replacing(Path(self.path(key)), durable=False) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, metadata))
            with suppress(OSError):
                os.utime(partial, (seal, seal))

    def has(self, key: str) -> bool:
        """Whether the entry is there and whole."""
        if self._is_sealed(key):
            return True
        try:
            seal = int(self._verified(key)[1]["seal"])
        except _DAMAGE:
            return False
        with suppress(OSError):
            os.utime(self.path(key), (seal, seal))
        return True

    def read(self, key: str) -> dict[str, Tensor]:
        try:
            return self._verified(key)[0]
        except _DAMAGE as error:
            if self._is_sealed(key):  # The disk is at fault, and seldom for one file alone.
                self._break_seals()
            raise DamagedEntryError(
                f"The cache entry {self.path(key)} is missing or damaged: run again to rebuild it."
            ) from error

    def _is_sealed(self, key: str) -> bool:
        """By the header, size and time alone."""
        try:
            with open(self.path(key), "rb") as file:
                status, head = os.fstat(file.fileno()), file.read(8)
                head += file.read(min(_body_start(head) - 8, _MOST_HEADER_BYTES))
            metadata = _metadata(head)
            return status.st_size == len(head) + int(metadata["bytes"]) and status.st_mtime == int(metadata["seal"])
        except _DAMAGE:
            return False

    def _verified(self, key: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        data = read_bytes(Path(self.path(key)))
        metadata = _metadata(data)
        if str(zlib.crc32(_body(data))) != metadata["crc32"]:
            raise ValueError("checksum")
        return safetensors.torch.load(data), metadata

    def _break_seals(self) -> None:
        """So that the next build reads every entry."""
        for key, path, _ in self._files():
            if key and not os.path.islink(path):
                with suppress(OSError):
                    os.utime(path)

    def size(self) -> int:
        return sum(size for _, _, size in self._files())

    def prune(self, keep: Collection[str], report: Report | None = None) -> tuple[int, int]:
        """Delete every other entry, and what killed builders left. Returns how many files and bytes went."""
        files = freed = held = 0
        patience = Patience()
        for key, path, size in self._files():
            if key not in keep:
                try:
                    delete(Path(path), patience)
                except HeldError:
                    held += 1
                else:
                    files, freed = files + 1, freed + size
        if held and report:
            report.note(f"Of the unused files in {self.folder}, {held} could not be deleted: in use, or read-only.")
        return files, freed

    def _files(self) -> Iterator[tuple[str | None, str, int]]:
        """Key, path and size of the files that are ours. Links are never followed."""
        for kind in KINDS:
            folder = self.folder / kind
            for entry in list(os.scandir(folder)) if folder.is_dir() and not folder.is_symlink() else ():
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    if _ENTRY.fullmatch(entry.name):
                        yield f"{kind}/{entry.name[:40]}", entry.path, status.st_size
                    elif _PARTIAL.fullmatch(entry.name) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        yield None, entry.path, status.st_size


def _body_start(data: bytes) -> int:
    return 8 + int.from_bytes(data[:8], "little")


def _body(data: bytes) -> memoryview:
    return memoryview(data)[_body_start(data) :]


def _header(data: bytes) -> dict[str, Any]:
    return dict(json.loads(data[8 : _body_start(data)]))


def _layout_sum(header: dict[str, Any]) -> str:
    """Of the tensors' names, types and shapes."""
    return str(zlib.crc32(json.dumps(header, sort_keys=True).encode()))


def _metadata(data: bytes) -> dict[str, str]:
    """Raises if the header is damaged. The first release kept no checksum of it."""
    header = _header(data)
    metadata = dict(header.pop("__metadata__"))
    if _LAYOUT_SUM in metadata and metadata[_LAYOUT_SUM] != _layout_sum(header):
        raise ValueError("checksum")
    return metadata
