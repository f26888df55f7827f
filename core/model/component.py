"""One network's residence: on disk until first needed, on the device while in use, in RAM between uses."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import psutil
import torch
from torch import nn

from ..accel.quantize import Converter
from ..errors import KilnError, brief
from ..progress import Progress
from ..weights.spec import NetworkSpec


class Component:
    """Shared by every copy of a recipe, and freed with the last of them."""

    def __init__(self, spec: NetworkSpec) -> None:
        self.spec = spec
        self._resident: tuple[nn.Module, object] | None = None
        self._lock = threading.RLock()

    @property
    def loaded(self) -> bool:
        return self._resident is not None

    @cached_property
    def replica(self) -> "Component":
        """For a second device."""
        return Component(self.spec)

    @contextmanager
    def on(
        self, device: torch.device, dtype: torch.dtype, converter: Converter | None, progress: Progress, *, keep: bool
    ) -> Iterator[nn.Module]:
        """Without `keep`, a network that this call had to load is dropped afterwards."""
        with self._lock:
            keep = keep or self.loaded
            try:
                yield self._bring(device, dtype, converter, progress)
            finally:
                resident = self._resident
                self._resident = None
                if resident:
                    keep = keep and _fits_in_ram(resident[0])
                    # Going to "meta" frees the memory even while a traceback still refers to the network.
                    with torch.inference_mode(False):
                        nn.Module.to(resident[0], "cpu" if keep else "meta")
                    self._resident = resident if keep else None

    # The host runs nodes in inference mode, and tensors made there cannot take part in a backward pass.
    @torch.inference_mode(False)
    def _bring(
        self, device: torch.device, dtype: torch.dtype, converter: Converter | None, progress: Progress
    ) -> nn.Module:
        recipe = (dtype, converter and (converter.scheme, converter.hardware.device))
        if self._resident is None or self._resident[1] != recipe:
            self._resident = None
            self._resident = self._load(device, dtype, converter, progress), recipe
        return nn.Module.to(self._resident[0], device)

    def _load(
        self, device: torch.device, dtype: torch.dtype, converter: Converter | None, progress: Progress
    ) -> nn.Module:
        """A network that fails while being quantized is thrown away, so a half-converted one never runs."""
        if converter is None:
            return self.spec.load(dtype, device, progress)
        try:
            net = self.spec.load(dtype, device, progress, converter)
            converter.verify(net)
        except (KilnError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise KilnError(
                f"Quantizing {self.spec.checkpoint.path} to {converter.scheme} failed ({brief(error)}), so it was "
                "not loaded: choose another quantization, or off."
            ) from error
        return net


def _fits_in_ram(net: nn.Module) -> bool:
    """With as much again to spare. Loading it anew is slow, but swapping is slower, and can end the process."""
    returning = sum(parameter.nbytes for parameter in net.parameters() if parameter.device.type != "cpu")
    return 2 * returning <= psutil.virtual_memory().available
