"""Running inside the host: its device, its progress bar and its cancel button."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from ...core.errors import explained
from ...core.requirements import require


class Bar:
    """A Progress."""

    def __init__(self) -> None:
        self._bar = comfy.utils.ProgressBar(1)

    def __call__(self, stage: str, done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()  # The bar's own check is throttled.
        self._bar.update_absolute(done, max(1, total))

    def preview(self, picture: Any) -> None:
        self._bar.update_absolute(self._bar.current, None, ("JPEG", picture, 512))


@contextmanager
def job(*packages: str) -> Iterator[Bar]:
    """For a node that needs no device."""
    require(*packages)
    from ...core.host import Host, hosted
    from .memory_flags import from_flags

    with explained(), hosted(Host(pins=from_flags().get("pins", True))):  # A stock model's batches are pinned too.
        yield Bar()


@contextmanager
def device_job(*packages: str) -> Iterator[tuple[torch.device, Bar]]:
    """For our own families, which share the device with the host's models."""
    with job(*packages) as bar:
        from .int8_kernels import offer_int8_kernels
        from .memory import sharing

        device = comfy.model_management.get_torch_device()
        if device.type == "cuda":
            offer_int8_kernels()
        try:
            with nullcontext() if device.type == "cpu" else sharing(device):
                yield device, bar
        finally:
            comfy.model_management.soft_empty_cache()
            if device.type == "cuda" and hasattr(getattr(torch, "accelerator", None), "empty_host_cache"):
                torch.accelerator.empty_host_cache()  # Pinned RAM that offload no longer holds.


def unless_unused(value: Any, message: str) -> Any:
    """For an output that may be None. A node that is linked to it then stops with `message`."""
    from comfy_execution.graph_utils import ExecutionBlocker

    return ExecutionBlocker(message) if value is None else value
