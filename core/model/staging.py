"""Putting one part of a model on a device with its LoRAs and accelerators. Every step is undone on the way out."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from ..accel import attention, quantize
from ..accel.blocks import blocks_of
from ..accel.compile import compiled, fused_projections
from ..accel.hardware import Hardware
from ..accel.offload import offloaded
from ..progress import Progress
from ..report import Report
from ..settings.accel import AccelSettings
from ..weights.applying import applied
from ..weights.lora import Update
from .base import Family
from .component import Component


@dataclass(frozen=True)
class DevicePlacement:
    family: Family
    settings: AccelSettings
    hardware: Hardware
    dtype: torch.dtype
    report: Report
    training: bool = False

    def quantization(self, role: str, component: Component) -> quantize.Converter | None:
        layers, settings = self.family.parts[role].quantizable, self.settings
        if layers is None:
            return None
        kind, asked = "denoiser", settings.quantize
        if role == "vae":
            kind, asked = "VAE", settings.quantize_vae
        elif role in self.family.text_roles:
            kind, asked = "text encoder", settings.quantize_text_encoder
        scheme, why = quantize.choose(asked, kind, component.spec, self.hardware, self.dtype)
        if scheme is None:
            if why:
                self.report.not_engaged[f"{role} quantization"] = why
            return None
        converter = quantize.Converter(scheme, layers, self.hardware, self.dtype)
        fast = converter.product() is not None and not self.training and role != "vae"
        self.report.engaged[f"{role} quantization"] = (
            f"{scheme}, {'with 8-bit products' if fast else 'weights only'} (approximate)"
        )
        return converter

    def offloaded_blocks(self, role: str, net: nn.Module) -> int:
        if role == "vae" or self.family.parts[role].quantizable is None:
            return 0
        blocks = len(blocks_of(net))
        if role in self.family.text_roles:
            return blocks * self.settings.offload_text_encoder
        return min(blocks, self.settings.offload_blocks)

    def enter(
        self,
        stack: ExitStack,
        role: str,
        component: Component,
        updates: Sequence[Update],
        progress: Progress,
        keep: bool,
    ) -> nn.Module:
        device, waiting = self.hardware.device, self.offloaded_blocks(role, component.spec.skeleton)
        home = torch.device("cpu") if waiting else device
        net = stack.enter_context(
            component.on(home, self.dtype, self.quantization(role, component), progress, keep=keep)
        )
        if role == "dit":
            self._speed_up(stack, net, plain=not (waiting or updates or self.training))
        if waiting:  # After compiling, so that the copies stay outside the graphs.
            # Pinning rounds each tensor up to a power of two, which a text encoder's few calls don't repay.
            stack.enter_context(offloaded(net, waiting, device, self.report, pin=role not in self.family.text_roles))
            self.report.engaged[f"{role} offload"] = f"{waiting} of {len(blocks_of(net))} blocks wait in RAM (exact)"
        stack.enter_context(applied(net, updates, self.dtype, device))
        return net

    def _speed_up(self, stack: ExitStack, net: nn.Module, plain: bool) -> None:
        tier, backend = self.settings.tier, self.settings.attention
        backend = "sdpa" if tier == "off" and backend == "auto" else backend
        if not attention.layers_of(net):
            if backend not in ("auto", "sdpa"):
                self.report.not_engaged[f"{backend} attention"] = f"{self.family.title} has attention of its own kind"
        elif kernel := attention.choose(backend, self.hardware, self.dtype, self.training, self.report):
            stack.enter_context(attention.installed(net, kernel))
        if tier == "max" and plain:
            stack.enter_context(fused_projections(net, self.report))
        elif tier == "max":
            self.report.not_engaged["fused QKV"] = "it does not combine with LoRAs, training or offload"
        if tier in ("compile", "max"):
            stack.enter_context(compiled(net, tier == "max", self.report))
