"""What Self-Test found, as text for a bug report and as JSON."""

import math
import platform
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from ..accel.hardware import Hardware

_PROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
_PACKAGES = ("diffusers", "transformers", "triton", "triton-windows", "sageattention", "comfy-kitchen")


@dataclass(frozen=True)
class Result:
    name: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    fault: str | None = None
    skipped: str | None = None
    """The reason."""

    @property
    def passed(self) -> bool:
        return self.fault is None and self.skipped is None

    def as_json(self) -> dict[str, Any]:
        if self.skipped is not None:
            return {"name": self.name, "skipped": self.skipped}
        figures = {name: _rounded(value) for name, value in self.figures.items()}
        return {"name": self.name, "passed": self.passed, **({"fault": self.fault} if self.fault else {}), **figures}

    def describe(self) -> str:
        figures, parts = self.figures, []
        if "speedup" in figures:
            parts.append("{speedup:.2f}x, {ms:.1f} ms against {plain_ms:.1f}".format(**figures))
        elif "ms" in figures:
            parts.append("{ms:.1f} ms".format(**figures))
        if "peak_mib" in figures:
            parts.append("{peak_mib:,.0f} MiB against {plain_peak_mib:,.0f}".format(**figures))
        if figures.get("tolerance"):
            parts.append("error {error:.1e} of {tolerance:.1e} allowed".format(**figures))
        parts += [figures[name] for name in ("outcome", "size") if name in figures]
        return f"{self.name}: {'; '.join(parts)}"


@dataclass(frozen=True)
class Findings:
    results: Sequence[Result]
    device: str
    machine: Mapping[str, str]
    seconds: float

    @property
    def passed(self) -> bool:
        """Skipping everything is not passing."""
        return any(result.passed for result in self.results) and not any(result.fault for result in self.results)

    def as_json(self) -> dict[str, Any]:
        checks = [result.as_json() for result in self.results]
        about = {"machine": dict(self.machine), "seconds": round(self.seconds, 1)}
        return {"passed": self.passed, "device": self.device, "checks": checks, **about}

    def describe(self) -> str:
        failed = [f"{result.name}: {result.fault}" for result in self.results if result.fault]
        passed = [result.describe() for result in self.results if result.passed]
        skipped = [f"{result.name}: {result.skipped}." for result in self.results if result.skipped]
        verdict = "FAILED" if failed else "passed" if passed else "could check nothing"
        counts = f"{len(failed)} failed, {len(passed)} passed, {len(skipped)} skipped"
        lines = [f"Framekiln Self-Test {verdict}: {counts}, in {self.seconds:.0f} s on {self.device}."]
        sections = {
            "Failed": failed,
            "Machine": [f"{name}: {value}" for name, value in self.machine.items()],
            "Passed (above 1x is faster than the plain path)": passed,
            "Skipped": skipped,
        }
        for title, entries in sections.items():
            lines += ["", f"{title}:", *(f"- {entry}" for entry in entries)] if entries else []
        return "\n".join(lines)


def describe_machine(hardware: Hardware, precision: str, host: Mapping[str, str]) -> dict[str, str]:
    """Only Windows' release is named: a Linux kernel's can hold the name of whoever built it."""
    system = platform.system()
    system += f" {platform.release()}" if system == "Windows" else ""
    facts = {"device": _device(hardware), "precision": precision, "Framekiln": _own_version(), **host}
    facts["system"] = f"{system} on {platform.machine()}, {psutil.virtual_memory().total / 2**30:.0f} GiB of RAM"
    facts |= {"Python": platform.python_version(), "PyTorch": str(torch.__version__)}
    if hardware.device.type == "cuda":
        facts["ROCm" if torch.version.hip else "CUDA"] = str(torch.version.hip or torch.version.cuda)
        with suppress(RuntimeError):  # Another cuDNN than PyTorch's own was loaded.
            facts["MIOpen" if torch.version.hip else "cuDNN"] = str(torch.backends.cudnn.version())
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _device(hardware: Hardware) -> str:
    if hardware.device.type == "cpu":
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    facts = [hardware.name or hardware.device.type]
    if hardware.total_bytes:
        facts.append(f"{hardware.free_bytes / 2**30:.1f} of {hardware.total_bytes / 2**30:.1f} GiB free")
    if any(hardware.capability):
        facts.append("compute capability {}.{}".format(*hardware.capability))
    return ", ".join(facts)


def _own_version() -> str:
    """A clone is not installed, and a wheel has no pyproject.toml."""
    with suppress(OSError, ValueError, KeyError):
        return tomllib.loads(_PROJECT.read_text(encoding="utf-8"))["project"]["version"]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("framekiln")
    return "unknown"


def _rounded(value: Any) -> Any:
    """JSON has no infinity."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.4g}") if math.isfinite(value) else None
