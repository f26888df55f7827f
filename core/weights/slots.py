"""A network's tensors by the places that hold them, so that each can be on a device of its own."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Slot(NamedTuple):
    table: dict[str, Any]
    """A layer's parameters, or its buffers."""
    name: str

    @property
    def tensor(self) -> Tensor:
        return self.table[self.name]

    def like(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, requires_grad=False) if isinstance(self.tensor, nn.Parameter) else values

    def put(self, tensor: Tensor) -> None:
        """A new tensor takes the place. Changing the old one's data would also change what autograd has saved."""
        self.table[self.name] = tensor


def own_slots(layer: nn.Module) -> list[Slot]:
    tables: list[Any] = [layer._parameters, layer._buffers]
    return [Slot(table, name) for table in tables for name, tensor in table.items() if tensor is not None]


def slots_of(*modules: nn.Module, but: Iterable[nn.Module] = ()) -> list[Slot]:
    left_out = {layer for module in but for layer in module.modules()}
    layers = [layer for module in modules for layer in module.modules() if layer not in left_out]
    return [slot for layer in layers for slot in own_slots(layer)]


def size_of(slots: Iterable[Slot]) -> int:
    return sum(slot.tensor.nbytes for slot in slots)


# The host runs nodes in inference mode, and tensors made there cannot take part in a backward pass.
@torch.inference_mode(False)
def move(slots: Iterable[Slot], device: torch.device) -> None:
    for slot in slots:
        if slot.tensor.device != device:
            slot.put(slot.like(slot.tensor.detach().to(device)))
