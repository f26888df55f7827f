"""Which device and number format to compute in."""

import re
from contextlib import suppress

import torch
from torch import Tensor

from .errors import KilnError
from .host import current_host

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_NO_TENSOR_CORES = re.compile(r"GTX|\bMX ?\d|CMP 30HX|\bT\d{3,4}\b")
"""The Turing cards that lack them: GTX 16, MX450 and MX550, T400 to T2000, and one mining card."""


def pick_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise KilnError(f"The device {name!r} is unknown: give auto, cpu, cuda or cuda:1, for example.") from error
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise KilnError(f"PyTorch finds no device {name}: give auto or cpu, or install a PyTorch built for your GPU.")
    return device


def has_bf16(device: torch.device) -> bool:
    """In hardware. Most CPUs, and NVIDIA cards before Ampere, only emulate it, several times slower than fp32."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "xpu"


def has_only_fp16_tensor_cores(device: torch.device) -> bool:
    """Volta and Turing, such as the RTX 20 series."""
    if device.type != "cuda" or has_bf16(device) or torch.cuda.get_device_capability(device) < (7, 0):
        return False
    return not _NO_TENSOR_CORES.search(torch.cuda.get_device_name(device))


def pick_dtype(precision: str, device: torch.device, *, fp16_safe: bool = False) -> torch.dtype:
    """`auto` picks fp16 only for a network that is known to stay within its range."""
    if precision != "auto":
        return _DTYPES[precision]
    if fp16_safe and has_only_fp16_tensor_cores(device):
        return torch.float16
    return torch.bfloat16 if has_bf16(device) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in _DTYPES.items() if known == dtype)


def uploaded(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`Tensor.to` that does not wait for the card. A large copy from pageable memory waits for its queue to empty."""
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device, dtype)
    if current_host().pins:
        with suppress(RuntimeError):  # With no memory left to pin, the copy is merely slower.
            tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True).to(dtype or tensor.dtype)
