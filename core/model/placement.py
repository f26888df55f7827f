"""Putting a model's part on a device with its LoRAs and accelerators. All but quantization is undone afterwards."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from ..accel import quantize
from ..accel.hardware import Hardware
from ..accel.offload import offloaded, spread
from ..progress import Progress
from ..report import Report
from ..settings.accel import AccelSettings
from ..weights.applying import applied
from ..weights.lora import Update
from .base import Family
from .component import Component
from .speed_up import speed_up


@dataclass(frozen=True)
class DevicePlacement:
    family: Family
    settings: AccelSettings
    hardware: Hardware
    dtype: torch.dtype
    report: Report
    training: bool = False

    def quantization(self, role: str, component: Component) -> quantize.Converter | None:
        part = self.family.parts[role]
        if part.quantizable is None:
            return None
        by_kind = {"text encoder": self.settings.quantize_text_encoder, "VAE": self.settings.quantize_vae}
        asked = by_kind.get(part.kind, self.settings.quantize)
        scheme, why = quantize.choose(asked, part.kind, component.spec, self.hardware, self.dtype)
        if scheme is None:
            if why:
                self.report.not_engaged[f"{role} quantization"] = why
            return None
        converter = quantize.Converter(scheme, part.quantizable, self.hardware, self.dtype)
        arithmetic = "with 8-bit products" if self.rounds_activations(role, converter) else "weights only"
        self.report.engaged[f"{role} quantization"] = f"{scheme}, {arithmetic} (approximate)"
        return converter

    def rounds_activations(self, role: str, converter: quantize.Converter | None) -> bool:
        """Only linear layers can, and a VAE is made of convolutions."""
        if converter is None or self.training or self.family.parts[role].kind == "VAE":
            return False
        return converter.product() is not None

    def offloaded_blocks(self, role: str, net: nn.Module) -> list[nn.Module]:
        part = self.family.parts[role]
        blocks = part.blocks(net)
        if part.kind == "text encoder":
            return blocks if self.settings.offload_text_encoder else []
        return [blocks[place] for place in spread(len(blocks), self.settings.offload_blocks)]

    def enter(
        self,
        stack: ExitStack,
        role: str,
        component: Component,
        updates: Sequence[Update],
        progress: Progress,
        keep: bool,
    ) -> nn.Module:
        part = self.family.parts[role]
        device = self.hardware.device
        offloading = bool(self.offloaded_blocks(role, component.spec.skeleton))
        home = torch.device("cpu") if offloading else device
        converter = self.quantization(role, component)
        net = stack.enter_context(component.on(home, self.dtype, converter, progress, keep=keep))
        if unused := component.spec.unused:
            self.report.note(
                f"{component.spec.checkpoint.path} holds tensors that are no part of the {part.title}, "
                f"such as {unused[0]}: they were left out."
            )
        blocks = part.blocks(net)
        if part.kind == "denoiser":
            speed_up(self, stack, net, blocks, plain=not (offloading or updates or self.training))
        if offloading:  # After compiling, so that the copies stay outside the graphs.
            waiting = self.offloaded_blocks(role, net)
            # Pinning rounds each tensor up to a power of two, which a text encoder's few calls don't repay.
            stack.enter_context(offloaded(net, waiting, device, self.report, pin=part.kind != "text encoder"))
            self.report.engaged[f"{role} offload"] = f"{len(waiting)} of {len(blocks)} blocks wait in RAM (exact)"
        stack.enter_context(applied(net, updates, self.dtype, device))
        return net
