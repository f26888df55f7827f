"""The `.npz` files that sd-scripts leaves beside each picture."""

import math
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...cache.encoders import ForeignCache, StaleError
from ...data.types import Item
from ...model.base import Tensors, compact

MAX_ARRAY_BYTES = 1 << 28


class SdScriptsCache(ForeignCache):
    def latent(self, item: Item, flipped: bool) -> Tensor | None:
        """Already normalised. The size in the file's name can be another picture's, so the one inside decides."""
        width, height = item.size
        path = self._find(item.path.with_name(f"{item.path.stem}_{width:04}x{height:04}_anima.npz"), item.path)
        if path is None:
            return None
        cells = f"{item.bucket[1] // 8}x{item.bucket[0] // 8}"
        latent, size = _arrays(path, f"latents{'_flipped' if flipped else ''}_{cells}", f"original_size_{cells}")
        if tuple(size.flatten().tolist()) != item.size:
            raise StaleError(f"{path.name} was made from a picture of another size")
        return (latent.unsqueeze(1) if latent.ndim == 3 else latent).float()

    def text(self, item: Item, text: str) -> Tensors | None:
        """The file doesn't hold its caption, but its T5 ids give it away."""
        path = self._find(item.path.with_name(f"{item.path.stem}_anima_te.npz"))
        if path is None:
            return None
        states, mask, ids, id_mask = _arrays(path, "prompt_embeds", "attn_mask", "t5_input_ids", "t5_attn_mask")
        if states.ndim != 2 or mask.shape != states.shape[:1] or ids.shape != id_mask.shape:
            raise StaleError(f"{path.name} holds arrays of unexpected shapes")
        ids = ids[id_mask.bool()]
        states = states[mask.bool()]
        if ids.tolist() != self.tokenizers["t5_tokenizer"].encode(text) or not len(states):
            raise StaleError(f"{path.name} was made from another caption")
        return compact({"states": states.float(), "t5_ids": ids.int()})


def _arrays(path: Path, *names: str) -> list[Tensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            if missing := [name for name in names if f"{name}.npy" not in archive.namelist()]:
                raise StaleError(f"{path.name} lacks {missing[0]}")
            return [_array(archive, f"{name}.npy") for name in names]
    except StaleError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have exceptions of their own.
        raise StaleError(f"{path.name} is damaged or holds pickled data") from error


def _array(archive: zipfile.ZipFile, name: str) -> Tensor:
    with archive.open(name) as file:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
        if math.prod(shape) * dtype.itemsize > MAX_ARRAY_BYTES:
            raise ValueError(f"{name} is too large")
        file.seek(0)
        return torch.from_numpy(np.lib.format.read_array(file, allow_pickle=False))
