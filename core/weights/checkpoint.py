"""A set of named tensors on disk: one safetensors file, or the shards of a diffusers folder."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..errors import KilnError
from .header import Stored, read_header

_FACTORS = ("kron_a.", "kron_b.")
_HASHED_WHOLE = 1 << 18
_SAMPLES = 4
_SAMPLE_BYTES = 1 << 14


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    """The file or folder, for messages."""
    tensors: Mapping[str, tuple[Stored, ...]]
    """One entry per tensor, or two where the tensor is stored as the factors of a Kronecker product."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    """What was stripped from the keys."""

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        stored: dict[str, Stored] = {}
        metadata: dict[str, str] = {}
        for file in _shards(path) if path.is_dir() else [path]:
            found, notes = read_header(file)
            stored |= found
            metadata |= notes
        first, second = _FACTORS
        tensors: dict[str, tuple[Stored, ...]] = {}
        for key, entry in stored.items():
            name = key.removeprefix(first)
            if key.startswith(first) and second + name in stored:
                tensors[name] = (entry, stored[second + name])
            elif not key.startswith(second):
                tensors[key] = (entry,)
        return cls(path, tensors, metadata)

    def __contains__(self, key: str) -> bool:
        return key in self.tensors

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self:
            raise KilnError(f"{self.path} is incomplete, as it lacks {self.prefix}{key}: download it again.")
        first, *rest = self.tensors[key]
        return tuple(a * b for a, b in zip(first.shape, rest[0].shape, strict=True)) if rest else first.shape

    def dtype(self, key: str) -> torch.dtype:
        return self.tensors[key][0].dtype

    def read(self, key: str) -> torch.Tensor:
        first, *rest = (part.read() for part in self.tensors[key])
        return torch.kron(first.float(), rest[0].float()) if rest else first

    def read_rows(self, key: str, part: int, parts: int) -> torch.Tensor:
        """One of `parts` equal row ranges. The others stay on the disk."""
        whole, *rest = self.tensors[key]
        if rest:
            return self.read(key).chunk(parts)[part].clone()
        size = whole.nbytes // parts
        shape = (whole.shape[0] // parts, *whole.shape[1:])
        return replace(whole, shape=shape, offset=whole.offset + part * size, nbytes=size).read()

    def count(self, stem: str) -> int:
        """How many numbered modules follow `stem`: the highest number plus one, so that a gap is noticed."""
        pattern = re.compile(re.escape(stem) + r"\.(\d{1,3})\.")
        return 1 + max((int(match[1]) for key in self.tensors if (match := pattern.match(key))), default=-1)

    def under(self, prefix: str) -> "Checkpoint":
        tensors = {key[len(prefix) :]: value for key, value in self.tensors.items() if key.startswith(prefix)}
        return replace(self, tensors=tensors, prefix=self.prefix + prefix)

    def find(self, telltale: str, prefixes: Iterable[str]) -> "Checkpoint | None":
        """The tensors under the first prefix that holds the key `telltale`."""
        return next((self.under(prefix) for prefix in prefixes if prefix + telltale in self), None)

    def without(self, pattern: str) -> "Checkpoint":
        return replace(self, tensors={key: value for key, value in self.tensors.items() if not re.match(pattern, key)})

    @cached_property
    def digest(self) -> str:
        """Tells weights apart by content, wherever the file lies, without reading gigabytes.

        Covers every name, type and shape, all bytes of small tensors and evenly spread samples of large ones.
        """
        digest = hashlib.sha256()
        for key, parts in sorted(self.tensors.items()):
            for part in parts:
                digest.update(f"{key} {part.dtype} {part.shape}".encode())
                size = part.nbytes if part.nbytes <= _HASHED_WHOLE else _SAMPLE_BYTES
                for start in sorted({(part.nbytes - size) * i // (_SAMPLES - 1) for i in range(_SAMPLES)}):
                    digest.update(
                        Stored(part.path, torch.uint8, (size,), part.offset + start, size).read().numpy().data
                    )
        return digest.hexdigest()


class FileTensors(dict[str, torch.Tensor]):
    """All of a file's tensors, for those who pass them on and those who need the file."""

    path: Path


def read_tensors(path: Path) -> FileTensors:
    file = Checkpoint.open(path)
    tensors = FileTensors({key: file.read(key) for key in file.tensors})
    tensors.path = path
    return tensors


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise KilnError(f"Cannot read {path} ({error.strerror}): download the whole model folder.") from error
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid JSON ({error}): download it again.") from error
    if not isinstance(config, dict):
        raise KilnError(f"{path} does not hold a JSON object: download it again.")
    return config


def _shards(folder: Path) -> list[Path]:
    """The files of one variant: folders may hold `model.safetensors` beside `model.fp16.safetensors`."""
    names = sorted((entry.name for entry in folder.iterdir() if not entry.name.startswith(".")), key=len)
    for name in names:
        if name.endswith(".json") and ".safetensors.index." in name:
            shards = read_config(folder / name).get("weight_map", {}).values()
            return [folder / Path(str(shard)).name for shard in sorted(set(shards))]
    for name in names:
        if name.endswith(".safetensors"):
            return [folder / name]
    raise KilnError(f"{folder} holds no .safetensors file: download the model's safetensors weights into it.")
