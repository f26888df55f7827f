"""The streaming model is published as a 32 GB training checkpoint. This takes its generator out, once."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ....errors import KilnError
from ....files import replacing, sweep_partials
from ....progress import Progress, silent
from ....weights.checkpoint import Checkpoint
from ....weights.header import DTYPES, Stored, header_bytes
from .dit import DIT

MODE_KEY = "framekiln.mode"
"""In a converted file's metadata. No tensor tells a streaming DiT from a bidirectional one."""

_METADATA = {"format": "pt", "framekiln.format_version": "1", MODE_KEY: "streaming"}


def convert(source: Path, target: Path, progress: Progress = silent, *, dtype: torch.dtype = torch.bfloat16) -> None:
    """Writes `target` whole or not at all, a tensor at a time. Only matrices are cast to `dtype`."""
    if target.resolve() == source.resolve():
        raise KilnError(f"Converting {source} would overwrite it: choose another name for the result.")
    tensors = _generator(source)
    kinds = {
        key: dtype if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype
        for key, tensor in tensors.items()
    }
    stored = {}
    offset = 0
    # Wider types first, so that every tensor is aligned.
    for key in sorted(tensors, key=lambda key: (-kinds[key].itemsize, key)):
        size = tensors[key].numel() * kinds[key].itemsize
        stored[key] = Stored(source, kinds[key], tuple(tensors[key].shape), offset, size)
        offset += size
    spec = DIT.from_file(Checkpoint(source, {key: (entry,) for key, entry in stored.items()}))
    if spec is None:
        raise KilnError(f"{source} does not hold a {DIT.title}: choose sana_dit/model.pt of the streaming model.")
    _ = spec.skeleton

    sweep_partials(target.parent)
    with replacing(target) as partial, partial.open("wb") as file:
        file.write(header_bytes(((key, at.dtype, at.shape) for key, at in stored.items()), _METADATA))
        for done, (key, entry) in enumerate(stored.items()):
            progress(f"Converting {source.name}", done, len(stored))
            file.write(tensors[key].detach().to(entry.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


def _generator(source: Path) -> dict[str, Tensor]:
    if not source.is_file():
        raise KilnError(f"The checkpoint {source} does not exist: check the path.")
    try:
        content = torch.load(source, map_location="cpu", mmap=True, weights_only=True)
    except PermissionError as error:
        raise KilnError(f"Cannot read {source} ({error.strerror}): check its permissions.") from error
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        if type(error).__name__ == "UnpicklingError":  # What `weights_only` raises when it refuses.
            raise KilnError(
                f"{source} holds more than tensors and plain values, and loading it could run code: "
                "download the published checkpoint."
            ) from error
        raise KilnError(f"{source} is cut off or is no PyTorch checkpoint: download it again.") from error
    weights = content.get("generator") if isinstance(content, Mapping) else None
    if not isinstance(weights, Mapping):
        raise KilnError(f"{source} has no generator entry: choose sana_dit/model.pt of the streaming model.")
    for key, value in weights.items():
        dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        if not isinstance(key, str) or not dense or value.dtype not in DTYPES.values():
            raise KilnError(f"{source} holds {key!r} as something other than a plain tensor: download it again.")
    return {key.removeprefix("model."): value for key, value in weights.items()}
