"""Telling one MODEL, CLIP or VAE from another, wherever its files lie and whatever the host has loaded."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....core.weights.checkpoint import Checkpoint

_SAMPLED_VALUES = 64


def files_of(patcher: Any) -> list[Path]:
    """Those that the host's own loaders read it from. Other loaders need not say."""
    loader = getattr(patcher, "cached_patcher_init", None)
    given = loader[1][0] if loader and loader[1] else []
    return [
        Path(path) for path in (given if isinstance(given, list | tuple) else [given]) if isinstance(path, str | Path)
    ]


def identity(patcher: Any, *settings: Any) -> str:
    """Of the weights, the LoRAs and merges patched into them, the LoRAs that run beside them, and `settings`."""
    digest = hashlib.sha256()
    for fact in _facts([type(patcher.model), _weights(patcher), patcher.patches, _bypass_loras(patcher), settings]):
        digest.update(fact)
    return digest.hexdigest()


def _weights(patcher: Any) -> Any:
    """Files are surer: the host leaves a weight that its file lacks as whatever was in memory."""
    files = files_of(patcher)
    if files and all(file.suffix in (".safetensors", ".sft") and file.is_file() for file in files):
        return [Checkpoint.open(file).digest for file in files]
    originals = {name: backup.weight for name, backup in patcher.backup.items()}
    return dict(patcher.model.named_parameters()) | originals


def _bypass_loras(patcher: Any) -> list[Any]:
    """By their signs, as the host changes their number format when it first uses them."""
    injections = [injection for group in patcher.injections.values() for injection in group]
    cells = [cell for injection in injections for cell in getattr(injection.inject, "__closure__", None) or ()]
    hooks = [hook for cell in cells for hook in getattr(cell.cell_contents, "hooks", ())]
    return [
        (
            hook.multiplier,
            [_sample(part).signbit() if isinstance(part, Tensor) else part for part in hook.adapter.weights],
        )
        for hook in hooks
    ]


def _facts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield repr(tuple(value.shape)).encode() + _sample(value).numpy().tobytes()
    elif isinstance(value, dict):
        yield from _facts(sorted(value.items(), key=lambda pair: str(pair[0])))
    elif isinstance(value, list | tuple):
        yield b"["
        for item in value:
            yield from _facts(item)
        yield b"]"
    elif value is None or isinstance(value, bool | int | float | str | torch.dtype):
        yield f"{value!r},".encode()
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__).encode()
        yield from _facts(getattr(value, "weights", None))


def _sample(tensor: Tensor) -> Tensor:
    values = getattr(tensor, "_qdata", tensor).detach().as_subclass(Tensor).flatten()
    return values[:: len(values) // _SAMPLED_VALUES | 1].cpu().float()
