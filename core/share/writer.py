"""Writing a LoRA with one layer in RAM, in a number format that may be narrower than its values need."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from torch import Tensor

from ..errors import KilnError
from ..files import replacing, require_writable, sweep_partials, unused_name, unwritable
from ..train.run.loras import opened
from ..train.run.metadata import hash_metadata
from ..weights.header import header_bytes
from ..weights.lora_checks import fails_its_hash
from .algebra import balanced

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_CHUNK = 1 << 22
_BF16_ROUNDING = 2**-8


def format_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype).removeprefix("torch."))


def file_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def rounded(factors: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Tensor], bool]:
    """The factors in `dtype`, and whether one is too small for it. Those too large for it come back infinite.

    fp16 has its full precision only from 6e-5 to 65504. A factor beyond that trades size with its partners.
    """

    def out_of_range(tensors: Mapping[str, Tensor]) -> float:
        sizes = [(tensor.to(dtype).float().sub_(tensor).norm(), tensor.norm()) for tensor in tensors.values()]
        return max((error / size).nan_to_num(0, 1).item() for error, size in sizes)

    lossy = False
    if dtype == torch.float16 and out_of_range(factors) > torch.finfo(dtype).eps / 2:
        factors = balanced(factors)
        lossy = out_of_range(factors) > _BF16_ROUNDING
    return {slot: tensor.to(dtype) for slot, tensor in factors.items()}, lossy


class Spool:
    """Tensors that wait on the disk, as a file's header has to know them all and their hash."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._files: dict[int, IO[bytes]] = {}
        """By the size of a value. Wide ones are written first, which aligns them for readers that map the file."""
        self._entries: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def add(self, key: str, tensor: Tensor) -> None:
        assert key not in self, key
        if tensor.itemsize not in self._files:
            self._files[tensor.itemsize] = self._stack.enter_context(TemporaryFile(dir=self._folder))  # noqa: SIM115
        self._files[tensor.itemsize].write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        self._entries[key] = tensor.dtype, tuple(tensor.shape)

    def save(self, path: Path, metadata: Mapping[str, str], *, renumber: bool) -> Path:
        """Never replaces a file. An equal one stands for this, and another is an error unless to `renumber`."""
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        metadata = dict(sorted({**metadata, **hash_metadata(digest.hexdigest())}.items()))
        entries = sorted(self._entries.items(), key=lambda entry: -entry[1][0].itemsize)
        if path.exists():
            numbered = (file for file in sorted(path.parent.iterdir()) if file.stem.rpartition("-")[0] == path.stem)
            if twin := next(
                (file for file in (path, *(numbered if renumber else ())) if self._is(file, metadata)), None
            ):
                return twin
            if not renumber:
                raise KilnError(f"{path} already exists and is another file: choose another name, or delete it first.")
            path = unused_name(path.parent, path.stem, path.suffix)
        with replacing(path) as unfinished, unfinished.open("wb") as file:
            file.write(header_bytes(((key, *entry) for key, entry in entries), metadata))
            file.writelines(self._chunks())
        return path

    def _chunks(self) -> Iterator[bytes]:
        for _, file in sorted(self._files.items(), reverse=True):
            file.seek(0)
            yield from iter(partial(file.read, _CHUNK), b"")

    def _is(self, path: Path, metadata: Mapping[str, str]) -> bool:
        file = opened(path) if path.is_file() else None
        if file is None or file.metadata != metadata:
            return False
        entries = {key: (file.dtype(key), file.shape(key)) for key in file.tensors}
        return entries == self._entries and not fails_its_hash(file)


@contextmanager
def spooling(path: Path) -> Iterator[Spool]:
    """For a file that is to lie at `path`."""
    require_writable(path.parent)
    sweep_partials(path.parent)
    try:
        with ExitStack() as stack:
            yield Spool(path.parent, stack)
    except OSError as error:
        raise unwritable(path, error) from error
