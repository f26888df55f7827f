"""Steering the host away from kernels that have no backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy_kitchen
import torch
from comfy.ldm.modules import attention
from comfy_kitchen.backends import eager
from torch import Tensor

from .....core.patching import patched


@contextmanager
def differentiable_kernels() -> Iterator[None]:
    """Process-wide. A fused kernel gives way to its plain twin only in a call that needs a gradient."""
    twins = {
        name: partial(_fused_or_plain, fused, getattr(eager, name))
        for name, fused in vars(comfy_kitchen).items()
        if name in eager.__all__ and callable(fused)
    }
    with patched(comfy.model_management, in_training=True), patched(comfy_kitchen, **twins):
        yield


def _fused_or_plain(fused: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tracked = any(isinstance(value, Tensor) and value.requires_grad for value in (*args, *kwargs.values()))
    return (plain if tracked and torch.is_grad_enabled() else fused)(*args, **kwargs)


def pytorch_attention(chosen: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """An `optimized_attention_override`. Sage attention, for one, drops the gradient without an error."""
    return attention.attention_pytorch(*args, **kwargs)
