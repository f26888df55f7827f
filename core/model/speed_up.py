"""The attention backend and the speed tier, on a diffusion model that is in place."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch import nn

from ..accel import attention
from ..accel.compile import compile_path, compiled, fused_projections, obstacle
from ..patching import patched
from ..timing import FastPath

if TYPE_CHECKING:
    from .placement import DevicePlacement


def speed_up(
    placement: "DevicePlacement", stack: ExitStack, net: nn.Module, blocks: Sequence[nn.Module], plain: bool
) -> None:
    """`plain` says that there are no LoRAs, offload or training."""
    tier, backend, report = placement.settings.tier, placement.settings.attention, placement.report
    if tier == "off" and backend == "auto":
        backend = "sdpa"
    paths = []
    if not attention.layers_of(net):
        if backend not in ("auto", "sdpa"):
            report.not_engaged[f"{backend} attention"] = f"{placement.family.title} has attention of its own kind"
    elif kernel := attention.choose(backend, placement.hardware, placement.dtype, placement.training, report):
        if placement.training and backend == "auto":
            paths.append(FastPath("cudnn attention", "in place of sdpa", report))
            report.engaged[f"attention on {placement.hardware.device}"] = "the faster of cudnn and sdpa"
        stack.enter_context(attention.installed(net, kernel, *paths))
    if tier == "max" and plain:
        stack.enter_context(fused_projections(net, report))
    elif tier == "max":
        report.not_engaged["fused QKV"] = "it does not combine with LoRAs, training or offload"
    if tier in ("compile", "max"):
        paths.append(path := compile_path(tier == "max", report))
        if why := obstacle(blocks, placement.hardware):
            path.turn_off(why)
        else:
            stack.enter_context(compiled(blocks, path, autotune=tier == "max"))
    stack.enter_context(patched(net, fast_paths=paths))


def fast_paths_of(net: nn.Module) -> list[FastPath]:
    """Those that training may time and turn off."""
    return vars(net)["fast_paths"]
