"""Putting a model's part on a device with its LoRAs and accelerators. Only its weights stay there afterwards."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from ..accel import quantize
from ..accel.hardware import Hardware
from ..accel.offload import offloaded, spread
from ..host import current_host
from ..progress import Progress
from ..report import Report
from ..settings.accel import AccelSettings, FittedSettings
from ..weights.applying import applied
from ..weights.lora import Update
from .base import Family, Part
from .component import Component, Stay
from .sizes import AsStored, Sizes, loaded_sizes
from .speed_up import speed_up

_ENCODERS = ("text encoder", "vision encoder")


def device_for(parts: Sequence[Part], device: torch.device) -> torch.device:
    """The host may want its VAEs on the CPU. A start image's other encoder goes with it."""
    kinds = {part.kind for part in parts}
    return torch.device("cpu") if current_host().vae_on_cpu and kinds - {"vision encoder"} == {"VAE"} else device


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
        compiled = self.settings.tier in ("compile", "max")
        scheme, why = quantize.choose(
            asked, part.kind, component.spec, self.hardware, self.dtype, compiled=compiled, training=self.training
        )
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

    def conversion(self, role: str, component: Component) -> quantize.Converter | AsStored | None:
        if converter := self.quantization(role, component):
            return converter
        layers = self.family.parts[role].quantizable
        wide = self.dtype == torch.float32 and self.hardware.device.type != "cpu"
        return AsStored(layers) if layers and wide else None

    def sizes(self, role: str, component: Component) -> Sizes:
        return loaded_sizes(component.spec, self.conversion(role, component), self.dtype)

    def offloaded_blocks(self, role: str, net: nn.Module) -> list[nn.Module]:
        part = self.family.parts[role]
        blocks = part.blocks(net)
        count = self.settings.offload_blocks
        if part.kind == "text encoder":
            whole = self.settings.offload_text_encoder or current_host().offloads_text
            count = len(blocks) if whole else FittedSettings.of(self.settings).text_blocks
        return [blocks[place] for place in spread(len(blocks), count)]

    def _stay(self, role: str, component: Component) -> Stay:
        fitted = FittedSettings.of(self.settings)
        skeleton = component.spec.skeleton
        waiting = self.offloaded_blocks(role, skeleton)
        ram = sum(self.sizes(role, component).of(waiting)) if waiting else 0
        return Stay(
            [path for path, module in skeleton.named_modules() if module in waiting],
            self.sizes(role, component).total if self.hardware.device.type == "cpu" else ram,
            fitted.room.get(role, math.inf),
            fitted.ceiling,
            minor=self.family.parts[role].kind in _ENCODERS,
            training=self.training,
        )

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
        stay = self._stay(role, component)
        offloading = bool(stay.waiting)
        current_host().describe(self.report)
        if part.kind == "VAE" and device.type != "cpu" and current_host().vae_on_cpu:
            self.report.note("This job needs its VAE beside the diffusion model, so that did not run on the CPU.")
        conversion = self.conversion(role, component)
        net = stack.enter_context(component.on(device, self.dtype, conversion, progress, stay, keep=keep))
        if unused := component.spec.unused:
            self.report.note(
                f"{component.spec.checkpoint.path} holds tensors that are no part of the {part.title}, "
                f"such as {unused[0]}: they were left out."
            )
        if isinstance(conversion, quantize.Converter) and not self.training:
            stack.enter_context(conversion.running(net, self.report))
        blocks = part.blocks(net)
        if part.kind == "denoiser":
            speed_up(self, stack, net, blocks, plain=not (offloading or updates or self.training))
        if offloading:  # After compiling, so that the copies stay outside the graphs.
            waiting = self.offloaded_blocks(role, net)
            stack.enter_context(offloaded(waiting, device, self.report, training=self.training))
            self.report.engaged[f"{role} offload"] = f"{len(waiting)} of {len(blocks)} blocks wait in RAM (exact)"
        stack.enter_context(applied(net, updates, self.dtype, device))
        return net
