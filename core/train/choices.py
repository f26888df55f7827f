"""A run's choice of fast paths. It is timed once for a card, and logged, as a path can change the last bits."""

from collections.abc import Callable, Iterable

import torch

from ..timing import settle
from .run.events import Event
from .trainable import TrainingNetwork

CHOICES = "choices"
"""The kind of event."""


class Choices:
    def __init__(self, network: TrainingNetwork, logged: Iterable[Event]) -> None:
        """Turns off what the run has done without on this card."""
        self._network = network
        device = network.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._card = f"{name}, PyTorch {torch.__version__}"
        self._recorded: dict[str, bool] = {}
        for event in logged:
            if event.get("card") == self._card and isinstance(event.get("paths"), dict):
                self._recorded |= event["paths"]
        for path in network.fast_paths:
            if path.possible and self._recorded.get(path.name) is False:
                path.turn_off("it was slower on this card when the run began")

    def make(self, one_pass: Callable[[], object]) -> dict[str, object] | None:
        """The fields of the event to log, if anything was left to choose."""
        undecided = [path for path in self._network.fast_paths if path.possible and path.name not in self._recorded]
        chosen = settle(undecided, one_pass, self._network.device)
        return {"card": self._card, "paths": chosen} if chosen else None
