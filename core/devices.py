"""Which device and number format to compute in."""

import torch

from .errors import KilnError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` never picks fp16, in which Anima's residual stream overflows."""
    return _DTYPES[("bf16" if has_bf16(device) else "fp32") if precision == "auto" else precision]


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in _DTYPES.items() if known == dtype)
