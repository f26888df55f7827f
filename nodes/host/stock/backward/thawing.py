"""The host makes its tensors in inference mode, and autograd refuses to save those. An alias is let through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..formats import is_plain


def thawed(value: Any) -> Any:
    """An ordinary tensor on the same memory. Anything but an inference tensor is returned as it is."""
    return _alias(value) if is_plain(value) and value.is_inference() else value


def _alias(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def thawed_weights(net: nn.Module) -> Iterator[None]:
    """The network holds aliases that need no gradient, and afterwards its very own tensors again."""
    swapped: list[tuple[dict[str, Any], str, Tensor]] = []
    try:
        for module in net.modules():
            holders: tuple[dict[str, Any], ...] = module._parameters, module._buffers, vars(module)
            for holder in holders:
                for name, tensor in list(holder.items()):
                    if tensor is not None and is_plain(tensor) and (tensor.is_inference() or tensor.requires_grad):
                        swapped.append((holder, name, tensor))
                        holder[name] = _alias(tensor)
        yield
    finally:
        for holder, name, tensor in swapped:
            holder[name] = tensor


class Thawing(TorchFunctionMode):
    """For tensors that no module holds, such as a bypass LoRA's. It costs a Python call per operation."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.is_grad_enabled():
            args = [thawed(value) for value in args]
            kwargs = {name: thawed(value) for name, value in (kwargs or {}).items()}
        return function(*args, **kwargs or {})


def needs_thawing(error: RuntimeError) -> bool:
    return "inference tensor" in str(error).lower()
