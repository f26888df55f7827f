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

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import KilnError
from ..files import PARTIAL_SUFFIX, replacing

FORMAT = "1"
KINDS = ("latents", "text", "start", "mask")

_ENTRY = re.compile(r"[0-9a-f]{40}\.safetensors")
_PARTIAL = re.compile(r"\.[0-9a-f]{32}" + re.escape(PARTIAL_SUFFIX))
_ABANDONED_SECONDS = 3600
_HEADER_BYTES = 2048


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
        body = _body(safetensors.torch.save(tensors))
        # The file's time is set to a past second that the header names. While the two agree nobody has touched the
        # file, and `has` need not read it. An even second survives FAT's clock.
        seal = int(time.time()) // 2 * 2 - 2
        metadata = {"format": FORMAT, "crc32": str(zlib.crc32(body)), "bytes": str(len(body)), "seal": str(seal)}
        with replacing(Path(self.path(key)), durable=False) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, metadata))
            with suppress(OSError):
                os.utime(partial, (seal, seal))

    def has(self, key: str) -> bool:
        """Whether the entry is there and whole."""
        try:
            with open(self.path(key), "rb", buffering=0) as file:
                status, head = os.fstat(file.fileno()), file.read(_HEADER_BYTES)
            metadata, start = _header(head)
            if status.st_size == start + int(metadata["bytes"]) and status.st_mtime == int(metadata["seal"]):
                return True
            self.read(key)
        except (OSError, ValueError, KeyError, TypeError, DamagedEntryError):
            return False
        with suppress(OSError):
            os.utime(self.path(key), (int(metadata["seal"]),) * 2)
        return True

    def read(self, key: str) -> dict[str, Tensor]:
        path = Path(self.path(key))
        try:
            data = path.read_bytes()
            if str(zlib.crc32(_body(data))) != _header(data)[0]["crc32"]:
                raise ValueError("checksum")
            return safetensors.torch.load(data)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            with suppress(OSError):
                os.utime(path)  # Breaks the seal, so that the next build looks closely.
            raise DamagedEntryError(
                f"The cache entry {path} is missing or damaged: run again to rebuild it."
            ) from error

    def size(self) -> int:
        return sum(size for _, _, size in self._files())

    def prune(self, keep: Collection[str]) -> tuple[int, int]:
        """Delete every other entry, and what killed builders left. Returns how many files and bytes went."""
        files = freed = 0
        for key, path, size in self._files():
            if key not in keep:
                with suppress(FileNotFoundError):
                    os.unlink(path)
                    files, freed = files + 1, freed + size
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


def _header(data: bytes) -> tuple[dict[str, str], int]:
    """The metadata, and where the tensors' bytes begin."""
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start])["__metadata__"], start


def _body(data: bytes) -> memoryview:
    return memoryview(data)[8 + int.from_bytes(data[:8], "little") :]
