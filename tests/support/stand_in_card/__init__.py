"""A stand-in CUDA card, for a process of its own: it cannot be taken out again.

It shows mixed devices, what is left on the card, running out of memory, and how much is held, moved, computed and
waited for. It cannot show real kernels, their workspaces, fragmentation, races between streams or speed.
"""

import importlib.util

import torch

from . import api, backend
from .card import GIB, Card, Counts
from .full_size import at_full_size, family_model, sparse_file
from .native import unavailable_reason
from .pack import adapt_pack

__all__ = [
    "CUDA",
    "GIB",
    "Card",
    "Counts",
    "adapt_pack",
    "at_full_size",
    "family_model",
    "install",
    "installed",
    "sparse_file",
    "unavailable_reason",
]

CUDA = torch.device("cuda", 0)
_installed = []


def install(**settings):
    """Takes `Card`'s fields. They may be changed on the card later."""
    if _installed:
        raise RuntimeError("This process already has a stand-in card.")
    # Imported later, the first would ask the card for more than it knows, and the second would offer real kernels.
    for name in filter(importlib.util.find_spec, ("torch._dynamo", "comfy_kitchen")):
        importlib.import_module(name)
    card = Card(**settings)
    generator = torch.Generator(CUDA)
    _installed.extend((card, backend.register(card, generator)))
    api.answer_for(card, generator)
    return card


def installed():
    return _installed[0] if _installed else None
