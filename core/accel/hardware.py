"""Devices as plain descriptions, so that every decision about them can be tested without one."""

from dataclasses import dataclass

import torch

from ..host import current_host
from . import residency


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    """CUDA's. (0, 0) for anything that is not an NVIDIA card."""
    total_bytes: int = 0
    free_bytes: int = 0
    """With what idle networks would give up, ours and the host's. Both are 0 where unknown, as on a CPU."""

    @property
    def consumer(self) -> bool:
        return "GeForce" in self.name

    def __str__(self) -> str:
        return f"{self.name} ({self.device})" if self.name else str(self.device)


def describe(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device)
    device = residency.indexed(device)
    capability = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    total = torch.cuda.mem_get_info(device)[1]
    free = residency.unused_bytes(device) + residency.idle_bytes(device) + current_host().idle_bytes(device)
    return Hardware(device, torch.cuda.get_device_name(device), capability, total, min(free, total))


def other_gpus(first: Hardware) -> list[Hardware]:
    count = torch.cuda.device_count() if first.device.type == "cuda" else 0
    return [describe(torch.device("cuda", index)) for index in range(count) if index != first.device.index]
