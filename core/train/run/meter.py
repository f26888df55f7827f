"""How fast a run goes, and how much memory it holds."""

from collections import deque

import psutil
import torch

_WINDOW = 50


class ThroughputMeter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._process = psutil.Process()

    def figures(self, seconds: float, steps_left: int) -> dict[str, float]:
        """For a step that took `seconds`. Rate and time left are of training steps alone."""
        self._recent.append(max(seconds, 1e-6))
        pace = sum(self._recent) / len(self._recent)
        figures = {
            "seconds": round(seconds, 4),
            "steps_per_second": float(f"{1 / pace:.4g}"),
            "seconds_left": round(pace * steps_left, 1),
            "ram_bytes": self._process.memory_info().rss,
        }
        if self._device.type in ("cuda", "xpu"):
            figures["vram_bytes"] = torch.get_device_module(self._device).memory_reserved(self._device)
        elif self._device.type == "mps":
            figures["vram_bytes"] = torch.mps.driver_allocated_memory()
        return figures
