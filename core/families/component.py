"""One network's residence: on disk until first needed, on the device while in use, in RAM between uses."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..progress import Progress
from ..weights.blueprint import Blueprint


class Component:
    """Shared by every copy of a recipe, and freed with the last of them."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self._resident: tuple[nn.Module, torch.dtype] | None = None
        self._lock = threading.RLock()

    @property
    def loaded(self) -> bool:
        return self._resident is not None

    @contextmanager
    def on(self, device: torch.device, dtype: torch.dtype, progress: Progress, *, keep: bool) -> Iterator[nn.Module]:
        """Without `keep`, a network that this call had to load is dropped afterwards."""
        with self._lock:
            keep = keep or self.loaded
            try:
                yield self._bring(device, dtype, progress)
            finally:
                resident, self._resident = self._resident, None
                if resident and keep:
                    with torch.inference_mode(False):
                        resident[0].to("cpu")
                    self._resident = resident
                elif resident:
                    resident[0].to("meta")  # Frees the memory even while a traceback still refers to the network.

    # The host runs nodes in inference mode, and tensors made there cannot take part in a backward pass.
    @torch.inference_mode(False)
    def _bring(self, device: torch.device, dtype: torch.dtype, progress: Progress) -> nn.Module:
        if self._resident is None or self._resident[1] != dtype:
            self._resident = None
            self._resident = (self.blueprint.load(dtype, device, progress), dtype)
        return self._resident[0].to(device)
