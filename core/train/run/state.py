"""`resume.state`: the weights and the optimizer's state at a step, with checksums of its tensors and of its header."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ...errors import KilnError
from ...files import write_bytes
from ...held import is_held
from ...weights.checkpoint import Checkpoint

FORMAT = 1
_NOTHING = "empty"
_HEADER_SUM = "header_crc32"
_STORED_TYPES = {torch.float32, torch.float64, torch.int64, torch.uint8}

Layout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class State:
    file: Checkpoint
    step: int
    lora: str
    """The digest of the LoRA that was saved with it."""
    stale_lora: str
    """If that save failed: the digest of the earlier LoRA that stayed in its place."""
    run_id: str
    """Empty in a state of the first release."""

    @classmethod
    def open(cls, path: Path, lora: Path) -> "State":
        try:
            file = Checkpoint.open(path)
            header = file.metadata
            state = cls(file, int(header["step"]), *(header.get(key, "") for key in ("lora", "stale_lora", "run")))
        except (KilnError, KeyError, ValueError, TypeError) as error:
            if is_held(error.__cause__):
                raise
            raise _damaged(path) from error
        layout = {key: (file.dtype(key), file.shape(key)) for key in file.tensors}
        if _HEADER_SUM in header:
            whole = header[_HEADER_SUM] == _header_sum(header, layout)
        else:
            whole = state._is_plausible(layout, lora)
        if not whole:
            raise _damaged(path)
        return state

    def read(self) -> dict[str, Tensor]:
        tensors = {key: self.file.read(key) for key in self.file.tensors}
        if _tensor_sum(tensors) != self.file.metadata.get("crc32"):
            raise _damaged(self.file.path)
        return tensors

    def _is_plausible(self, layout: Layout, lora: Path) -> bool:
        """The first release kept no checksum of the header, but the LoRA that it saved names the step too."""
        if self.step < 0 or (self.step == 0) != (_NOTHING in layout):
            return False
        if not {dtype for dtype, _ in layout.values()} <= _STORED_TYPES:
            return False
        try:
            saved = Checkpoint.open(lora)
        except KilnError:
            return True
        return saved.digest != self.lora or saved.metadata.get("ss_steps") in (None, str(self.step))


def write_state(
    path: Path, step: int, tensors: dict[str, Tensor], run_id: str, *, lora: str = "", stale_lora: str = ""
) -> None:
    header = {"format": str(FORMAT), "step": str(step), "crc32": _tensor_sum(tensors), "run": run_id}
    header |= {"lora": lora, "stale_lora": stale_lora}
    tensors = tensors or {_NOTHING: torch.zeros(1)}
    header[_HEADER_SUM] = _header_sum(header, {key: (t.dtype, tuple(t.shape)) for key, t in tensors.items()})
    write_bytes(path, safetensors.torch.save(tensors, header))


def foreign_state(path: Path) -> KilnError:
    return KilnError(
        f"{path} belongs to another run than the settings.json beside it: restore the right one, or choose another run."
    )


def _damaged(path: Path) -> KilnError:
    return KilnError(f"{path} is damaged: restore it, or start a new run from the LoRA, which is kept.")


def _tensor_sum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for key in sorted(tensors):
        total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(key.encode(), total))
    return str(total)


def _header_sum(header: Mapping[str, str], layout: Layout) -> str:
    fields = {key: value for key, value in header.items() if key != _HEADER_SUM}
    return str(zlib.crc32(json.dumps([fields, layout], sort_keys=True, default=str).encode()))
