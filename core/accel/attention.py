"""Attention backends. Each is a function that a network's attention layers hold, so no global default changes."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import brief
from ..report import Report
from ..timing import FastPath
from .hardware import Hardware

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Unmasked attention on [batch, heads, tokens, head size]."""

_PROBE_ERROR = 0.1
"""Sage rounds to 8 bits and is off by a few per cent."""


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask)


# The two kernels of PyTorch are called directly: its selector is process-wide, and not safe across threads.
def _cudnn(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, torch.is_grad_enabled())[0]


def _flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


@torch.compiler.disable
def _sage(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Version 1 centres the keys in place, and a batch shares them with its prompt's later steps."""
    from sageattention import sageattn

    return sageattn(query, key.clone(), value, tensor_layout="HND")


KERNELS: dict[str, Kernel] = {"cudnn": _cudnn, "flash": _flash, "sage": _sage}


def unsupported_reason(backend: str, hardware: Hardware, dtype: torch.dtype, training: bool) -> str | None:
    """Why a backend cannot run, from the description alone."""
    if hardware.capability < (8, 0):
        return f"it needs an NVIDIA card from the RTX 30 series on, and this is {hardware}"
    if dtype == torch.float32:
        return "it needs bf16, and the model runs in fp32"
    if backend == "sage" and training:
        return "it has no backward pass"
    if backend == "sage" and importlib.util.find_spec("sageattention") is None:
        return "the package sageattention is not installed"
    return None


def choose(asked: str, hardware: Hardware, dtype: torch.dtype, training: bool, report: Report) -> Kernel | None:
    """None is PyTorch's own choice. On Windows that is never flash attention, which its wheels lack."""
    backend = asked
    if asked == "auto":
        backend = "sdpa" if unsupported_reason("cudnn", hardware, dtype, training) else "cudnn"
    where = f"attention on {hardware.device}"
    if backend != "sdpa":
        why = unsupported_reason(backend, hardware, dtype, training) or _probe(
            KERNELS[backend], hardware.device, dtype, training
        )
        if why is None:
            title = "sage (approximate)" if backend == "sage" else backend
            report.engaged[where] = f"{title}; sdpa where a mask is needed"
            return KERNELS[backend]
        report.not_engaged[f"{backend} {where}"] = why
    report.engaged[where] = "sdpa"
    return None


@torch.inference_mode(False)
def _probe(kernel: Kernel, device: torch.device, dtype: torch.dtype, training: bool) -> str | None:
    """Two rows share their keys and values, as a batch shares its prompt."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, n, 2, 128, generator=generator).to(device, dtype).transpose(1, 2) for n in (77, 131, 131)]
    inputs = [torch.cat([inputs[0], -inputs[0]]), *(shared.expand(2, -1, -1, -1) for shared in inputs[1:])]
    try:
        with torch.set_grad_enabled(training):
            results = []
            for attend, precision in ((kernel, dtype), (sdpa, torch.float32)):
                query, key, value = (tensor.to(precision).detach().requires_grad_(training) for tensor in inputs)
                output = attend(query, key, value).float()
                results.append(
                    [output, *(torch.autograd.grad(output.square().sum(), [query, key, value]) if training else ())]
                )
        if not all((ours - right).norm() <= _PROBE_ERROR * right.norm() for ours, right in zip(*results, strict=True)):
            return "a trial gave wrong or non-finite values"
    except Exception as error:
        return f"a trial failed ({brief(error)})"
    return None


def _attend(
    kernel: Kernel, path: FastPath | None, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    if mask is not None or key.shape[2] == 1 or (path is not None and not path.on):
        return sdpa(query, key, value, mask)
    # Autocast leaves some inputs in fp32, and does not lower them for these kernels as it does for sdpa.
    kind = value.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    return kernel(query.to(dtype), key.to(dtype), value.to(dtype))


def layers_of(net: nn.Module) -> list[nn.Module]:
    """The layers that call their own `attend`, which a family sets to `sdpa` when it builds them."""
    return [layer for layer in net.modules() if "attend" in vars(layer)]


@contextmanager
def installed(net: nn.Module, kernel: Kernel, path: FastPath | None = None) -> Iterator[None]:
    """With a `path`, only while that is on."""
    layers = layers_of(net)
    attend = partial(_attend, kernel, path)
    try:
        for layer in layers:
            vars(layer)["attend"] = attend
        yield
    finally:
        for layer in layers:
            vars(layer)["attend"] = sdpa
