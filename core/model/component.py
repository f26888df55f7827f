"""One network's residence: on disk until first needed, then on the device until its room is needed, then in RAM."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from ..accel import residency
from ..accel.quantize import Converter
from ..accel.residency import Resident
from ..errors import KilnError, brief
from ..host import current_host
from ..progress import Progress
from ..weights.spec import NetworkSpec
from .sizes import AsStored


@dataclass(frozen=True)
class Stay:
    """How a network is to be on its device."""

    waiting: Sequence[str] = ()
    """Paths of the blocks that stay in RAM."""
    ram: int = 0
    """The bytes that it takes there."""
    needed: float = math.inf
    """Bytes of the device for it and its work. If that is unknown, all that is idle leaves."""
    limit: float = math.inf
    """For that and all our other networks there."""
    minor: bool = False
    training: bool = False


class Component:
    """Shared by every copy of a recipe, and freed with the last of them."""

    def __init__(self, spec: NetworkSpec) -> None:
        self.spec = spec
        self._resident: Resident | None = None
        self._recipe: object = None
        self._lock = threading.RLock()

    @property
    def loaded(self) -> bool:
        return self._resident is not None and self._resident.net is not None

    @cached_property
    def replica(self) -> "Component":
        """For a second device."""
        return Component(self.spec)

    @contextmanager
    def on(
        self,
        device: torch.device,
        dtype: torch.dtype,
        converter: Converter | AsStored | None,
        progress: Progress,
        stay: Stay,
        *,
        keep: bool,
    ) -> Iterator[nn.Module]:
        """Without `keep`, a network that this call had to load is dropped afterwards."""
        device = residency.indexed(device)
        with self._lock:
            keep = keep or self.loaded
            try:
                resident = self._bring(device, dtype, converter, progress, stay)
                assert resident.net
                resident.users += 1
                resident.training |= stay.training
                try:
                    yield resident.net
                finally:
                    resident.release()
            finally:
                self._leave(device, stay, keep)

    # The host runs nodes in inference mode, and tensors made there cannot take part in a backward pass.
    @torch.inference_mode(False)
    def _bring(
        self,
        device: torch.device,
        dtype: torch.dtype,
        converter: Converter | AsStored | None,
        progress: Progress,
        stay: Stay,
    ) -> Resident:
        recipe = dtype, (converter.scheme, converter.hardware.device) if isinstance(converter, Converter) else converter
        if self._recipe != recipe:
            self._resident = None
        self._recipe = recipe

        def more_ram() -> int:
            return max(0, stay.ram - (self._resident.in_ram if self._resident else 0))

        # This network itself may be dropped here, if it is a text encoder that holds the RAM which a DiT needs.
        residency.make_room(device, stay.needed, limit=stay.limit, arriving=self._resident, promised=more_ram())
        residency.make_ram(more_ram(), sparing=self._resident)
        if not self.loaded:
            net = self._load(device, dtype, converter, progress, stay.waiting)
            self._resident = Resident(net, device, minor=stay.minor)
        assert self._resident and self._resident.net
        self._resident.arrange(device, [self._resident.net.get_submodule(path) for path in stay.waiting])
        return self._resident

    def _leave(self, device: torch.device, stay: Stay, keep: bool) -> None:
        """The steps of a training run get back all their room. Only CUDA says how much of a device is free."""
        host = current_host()
        training = [] if stay.training else residency.in_training(device)
        stays = device.type == "cuda" and host.keeps and not training and not (stay.minor and host.offloads_text)
        if self._resident and not self._resident.users:
            if not keep:
                self._resident.drop()
            elif not stays:
                self._resident.evict()
        for each in training:
            each.take_back()

    def _load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        converter: Converter | AsStored | None,
        progress: Progress,
        waiting: Sequence[str],
    ) -> nn.Module:
        """A network that fails while being quantized is thrown away, so a half-converted one never runs."""
        if not isinstance(converter, Converter):
            return self.spec.load(dtype, device, progress, converter, waiting)
        try:
            net = self.spec.load(dtype, device, progress, converter, waiting)
            converter.verify(net)
        except (KilnError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise KilnError(
                f"Quantizing {self.spec.checkpoint.path} to {converter.scheme} failed ({brief(error)}), so it was "
                "not loaded: choose another quantization, or off."
            ) from error
        return net
