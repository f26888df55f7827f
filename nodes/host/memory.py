"""Sharing the GPU with the host's memory manager: we unload its models as far as we need, and it can unload ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from comfy import model_management, model_patcher
from torch import nn

from ...core.accel import residency
from ...core.errors import brief
from ...core.host import Host, hosted
from .memory_flags import from_flags

_EVERYTHING = 1e30
_KEEPING = "staying on the GPU"
_PARTLY = "unloading only what is needed"


class Framekiln(nn.Module):
    """Gives our entry its name in the host's log."""


class _IdleNetworks(model_patcher.ModelPatcher):
    """All that we have left on one device, as one model. It holds none of them, so they are freed as ever."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(Framekiln(), device, torch.device("cpu"))

    def model_size(self) -> int:
        return self.loaded_size()

    def loaded_size(self) -> int:
        return residency.idle_bytes(self.load_device)

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        with hosted(ComfyHost(**from_flags())):
            return residency.evict(self.load_device, memory_to_free)

    def detach(self, unpatch_all: bool = True) -> nn.Module:
        """Without `unpatch_all` the host is only replacing its entry."""
        if unpatch_all:
            self.partially_unload(self.offload_device, _EVERYTHING)
        return self.model


_idle_networks = cache(_IdleNetworks)
"""The host refers to a model only weakly."""


class ComfyHost(Host):
    def idle_bytes(self, device: torch.device) -> int:
        """With --highvram its models are unloaded to the very same device."""
        if _PARTLY in self.not_obeyed:
            return 0
        models = [model for model in model_management.loaded_models() if model is not None]
        return sum(model.loaded_size() for model in models if model.load_device == device != model.offload_device)

    def free(self, device: torch.device, wanted: float) -> None:
        if _PARTLY not in self.not_obeyed:
            model_management.free_memory(min(wanted, _EVERYTHING), device)

    def free_ram(self, wanted: int) -> None:
        if release := getattr(model_management, "ensure_pin_budget", None):
            release(wanted)

    def pinnable(self, wanted: int) -> int:
        """The host's own pins count against the same cap."""
        cap = getattr(model_management, "MAX_PINNED_MEMORY", 0)
        if cap <= 0:
            return super().pinnable(wanted)
        if release := getattr(model_management, "ensure_pin_registerable", None):
            release(wanted)
        return max(0, min(wanted, int(cap - getattr(model_management, "TOTAL_PINNED_MEMORY", 0))))


def _register(device: torch.device) -> None:
    """`load_models_gpu` would unload others to make room for work that is already done."""
    entry = model_management.LoadedModel(_idle_networks(device))
    entry.model_load()
    entry.currently_used = False
    model_management.current_loaded_models.insert(0, entry)


def _withdraw() -> None:
    """During a job we choose ourselves which of our networks leave."""
    entries = model_management.current_loaded_models
    for entry in [entry for entry in entries if isinstance(entry.model, _IdleNetworks)]:
        entry.model_finalizer.detach()
        entries.remove(entry)


def _without(host: ComfyHost, feature: str, error: Exception) -> ComfyHost:
    return replace(host, not_obeyed={**host.not_obeyed, feature: f"as this ComfyUI has changed ({brief(error)})"})


def _tried(device: torch.device) -> ComfyHost:
    """A symbol that the host lacks costs one feature."""
    host = ComfyHost(**from_flags())
    try:
        _register(device)
        _withdraw()
    except (AttributeError, TypeError) as error:
        host = replace(_without(host, _KEEPING, error), keeps=False)
    try:
        host.idle_bytes(device)
        _ = model_management.free_memory
    except (AttributeError, TypeError) as error:
        host = _without(host, _PARTLY, error)
        model_management.unload_all_models()
    return host


@contextmanager
def sharing(device: torch.device) -> Iterator[None]:
    """Around a job of one of our families."""
    host = _tried(device)
    with hosted(host):
        try:
            yield
        finally:
            for each in residency.occupied():
                if host.keeps:
                    _register(each)
                else:
                    residency.evict(each)
