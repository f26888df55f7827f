"""The table of contents of a safetensors file, and what to say when a file has none.

The safetensors library keeps offsets to itself, and writes a file only from tensors that are all in RAM.
`Checkpoint.digest` samples bytes by offset, and models are converted a tensor at a time.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import KilnError
from ..held import patiently

MAX_HEADER_BYTES = 100_000_000

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,
    "C64": torch.complex64,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_IMPOSTORS = {
    b"GGUF": "a GGUF file",
    b"PK\x03\x04": "a pickled checkpoint or a zip archive",
    b"\x80\x02": "a pickled checkpoint",
    b"version https://git-lfs": "a Git LFS pointer",
    b"<": "a web page",
}


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def read(self) -> torch.Tensor:
        """Copies from disk. A memory map would count twice against RAM, and lock the file on Windows."""
        raw = torch.empty(self.nbytes, dtype=torch.uint8)
        try:
            with patiently(lambda: self.path.open("rb")) as file:
                file.seek(self.offset)
                complete = file.readinto(raw.numpy().data) == self.nbytes
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if not complete:
            raise KilnError(f"{self.path} became shorter while it was being read: wait for it to finish copying.")
        return raw.view(self.dtype).view(self.shape) if self.nbytes else torch.empty(self.shape, dtype=self.dtype)


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The file's tensors and metadata. Raises unless every byte that they promise is there."""
    try:
        size = path.stat().st_size
        with patiently(lambda: path.open("rb")) as file:
            start = file.read(32)
            length = int.from_bytes(start[:8], "little")
            if start[8:9] != b"{" or length > MAX_HEADER_BYTES:
                raise _not_safetensors(path, start)
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        raise _unreadable(path, error) from error
    if len(text) < length:
        raise KilnError(f"{path} is cut off inside its header, after {size:,} bytes: download it again.")
    try:
        table = json.loads(text)
        metadata = dict(table.pop("__metadata__", None) or {})
        tensors = {key: _stored(path, 8 + length, entry) for key, entry in table.items()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise KilnError(f"{path} has a damaged or unsupported safetensors header: download it again.") from error
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if size < needed:
        raise KilnError(f"{path} is cut off, with {size:,} of its {needed:,} bytes: download it again.")
    return tensors, metadata


def _stored(path: Path, base: int, entry: dict) -> Stored:
    dtype = DTYPES[entry["dtype"]]
    shape = tuple(entry["shape"])
    (start, end) = entry["data_offsets"]
    whole = all(isinstance(number, int) and number >= 0 for number in (start, end, *shape))
    if not whole or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(entry)
    return Stored(path, dtype, shape, base + start, end - start)


def _not_safetensors(path: Path, start: bytes) -> KilnError:
    found = next((what for magic, what in _IMPOSTORS.items() if start.startswith(magic)), "not a safetensors file")
    return KilnError(f"{path} is {found if start else 'empty'}: download the .safetensors version of it.")


def _unreadable(path: Path, error: OSError) -> KilnError:
    return KilnError(f"Cannot read {path} ({error.strerror or error}): check the path and its permissions.")


def header_bytes(tensors: Iterable[tuple[str, torch.dtype, Sequence[int]]], metadata: Mapping[str, str]) -> bytes:
    """The start of a file in which tensors of these names, types and shapes follow, in this order."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    table = {}
    end = 0
    for key, dtype, shape in tensors:
        start = end
        end = end + math.prod(shape) * dtype.itemsize
        table[key] = {"dtype": codes[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": dict(metadata), **table}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
