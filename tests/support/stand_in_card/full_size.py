"""Real models on the card without their memory or arithmetic: large tensors have a shape, and no values."""

import json
import math
import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import psutil
import torch

from .card import GIB
from .native import shim

LARGE_IN_RAM = 1 << 18
"""Larger tensors are neither read nor copied within RAM. Their memory is counted but untouched, and reads as zeros."""


def _copy_in_ram(target, source, non_blocking=False):
    if target.numel() > LARGE_IN_RAM:
        return target
    composed = torch._C.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten.copy_.default._op_dk(composed, target, source, non_blocking)


def _virtual_memory(card, real):
    if card.ram_gib is None:
        return real()
    total = int(card.ram_gib * GIB)
    used = int(card.system_gib * GIB) + card.ram.used
    left = max(total - used, 0)
    return real()._replace(total=total, available=left, free=left, used=used, percent=100 * used / total)


@contextmanager
def at_full_size(card):
    from framekiln.core.weights.header import Stored

    def read(stored, real=Stored.read):
        card.add(read=stored.nbytes)
        large = math.prod(stored.shape) > LARGE_IN_RAM
        return torch.empty(stored.shape, dtype=stored.dtype) if large else real(stored)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(Stored, "read", read),
        patch.object(psutil, "virtual_memory", partial(_virtual_memory, card, psutil.virtual_memory)),
        patch.object(card, "full_size", True),
    ):
        library.impl("copy_", _copy_in_ram, "CPU")
        shim().count_ram(True)
        try:
            yield
        finally:
            shim().count_ram(False)


def sparse_file(path, tensors, metadata=None):
    """A safetensors file of zeros that takes no room. `tensors` are names, dtypes and shapes."""
    from framekiln.core.weights.header import header_bytes

    path.write_bytes(header := header_bytes(tensors, metadata or {}))
    os.truncate(path, len(header) + sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in tensors))
    return path


_FAMILIES = {
    "anima": {"dit": "anima_dit", "text_encoder": "qwen3_06b", "vae": "qwen_image_vae"},
    "hunyuan15": {"dit": "hv15_dit", "text_encoder": "qwen25_vl_7b", "vae": "hv15_vae", "glyph_encoder": "byt5_glyph"},
}


def family_model(name, folder):
    """Anima or HunyuanVideo 1.5 in bf16, from the layouts of their published files and with ComfyUI's tokenizers."""
    from comfy_server import COMFYUI
    from oracles import ORACLES

    from framekiln.core.families.opening import open_model

    files = {}
    for role, layout in _FAMILIES[name].items():
        shapes = json.loads((ORACLES / "layouts" / f"{layout}.json").read_bytes())["keys"]
        prefix = "net." if layout == "anima_dit" else ""
        tensors = [(prefix + key, torch.bfloat16, shape) for key, shape in shapes.items()]
        files[role] = sparse_file(folder / f"{layout}.safetensors", tensors)
    return open_model(files.pop("dit"), files, tokenizers=[COMFYUI])
