"""Whether a workload fits a device, from shapes alone, and what to change if it doesn't.

One part of a model works at a time and the others make room, so the peak is the largest of three: the text encoder,
the diffusion model at work, and the VAE at work.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..accel import residency
from ..errors import KilnError
from ..host import current_host
from ..report import Report
from ..settings.accel import FittedSettings
from ..settings.model import SMALLER_TILES
from ..settings.workload import Workload
from .activations import activation_bytes
from .model import Model
from .placement import DevicePlacement, device_for
from .vae_memory import vae_bytes

GB = 2**30
RESERVE = GB
"""For the driver, the desktop, library workspaces and fragmentation."""

_TRAINED_BYTES = 16
"""A value, its gradient and AdamW's two moments, in fp32."""
_TEXT_AT_WORK = GB // 2
"""The states of every layer for the longest prompt."""
_MARGIN = 1.25
"""Estimates of work are within a fifth. Idle networks stay only in the room beyond that."""
_FRAME_BYTES = 2 * 3 * torch.float32.itemsize
"""For a pixel of the result, while it is put together."""


@dataclass(frozen=True)
class Estimate:
    """In bytes."""

    weights: int
    activations: int
    optimizer: int
    text_encoder: int
    vae: int

    @property
    def denoiser(self) -> int:
        return self.weights + self.activations + self.optimizer

    @property
    def peak(self) -> int:
        return max(self.denoiser, self.text_encoder, self.vae)

    def __str__(self) -> str:
        unit, name = (GB, "GB") if self.peak >= GB else (2**20, "MB")
        parts = ", ".join(f"{part.replace('_', ' ')} {size / unit:.1f}" for part, size in vars(self).items() if size)
        return f"{self.peak / unit:.1f} {name} at its peak ({parts})"


def estimate(model: Model, workload: Workload, device: torch.device) -> Estimate:
    placement = model.placement(device)
    weights = sum(weight_bytes(model, role, placement) for role in model.family.denoiser_roles)
    activations = max(activation_bytes(model, each, placement) for each in (workload, *workload.previews))
    decoding = _decoding_bytes(model, workload, device)
    if not workload.trained_values:
        return Estimate(weights, activations, optimizer=0, text_encoder=_text_bytes(model, device), vae=decoding)
    # The diffusion model lends its room while a preview is decoded, but the optimizer stays.
    state = _optimizer_bytes(workload)
    return Estimate(weights, activations, optimizer=state, text_encoder=0, vae=decoding and decoding + state)


def _optimizer_bytes(workload: Workload) -> int:
    return workload.trained_values * (_TRAINED_BYTES + workload.averaged * torch.float32.itemsize)


def placement_of(model: Model, role: str, device: torch.device, precision: str = "auto") -> DevicePlacement:
    """As when this part is used alone."""
    return model.placement(device_for([model.family.parts[role]], device), precision, roles=[role])


def weight_bytes(model: Model, role: str, placement: DevicePlacement) -> int:
    """What is on the device at once, with quantization, offload and LoRAs."""
    skeleton = model.spec(role).skeleton
    sizes = placement.sizes(role, model.components[role])
    waiting = sizes.of(placement.offloaded_blocks(role, skeleton))
    visiting = sum(sorted(waiting)[-2:])  # The running block, and the next on its way.
    updates = (update for lora in model.loras for update in lora.updates if update.role == role)
    loras = sum(factor.numel() for update in updates for factor in update.factors.values()) * placement.dtype.itemsize
    return sizes.total - sum(waiting) + visiting + sizes.dequantized + loras


def waiting_bytes(model: Model, roles: Sequence[str], device: torch.device) -> int:
    """What these parts keep in RAM while they work."""
    total = 0
    for role in roles:
        placement = placement_of(model, role, device)
        if waiting := placement.offloaded_blocks(role, model.spec(role).skeleton):
            total += sum(placement.sizes(role, model.components[role]).of(waiting))
    return total


def _text_roles(model: Model) -> list[str]:
    return [role for role in model.family.text_roles if role in model.components]


def _text_bytes(model: Model, device: torch.device) -> int:
    return sum(weight_bytes(model, role, placement_of(model, role, device)) for role in _text_roles(model))


def _decoded(workload: Workload) -> list[Workload]:
    return [each for each in (workload, *workload.previews) if each.vae_tile is not None]


def _vae_at_work(model: Model, workload: Workload, device: torch.device) -> int:
    return vae_bytes(model, workload, placement_of(model, "vae", device, workload.vae.precision), workload.vae)


def _decoding_bytes(model: Model, workload: Workload, device: torch.device, *, in_ram: bool = False) -> int:
    """On `device`, or `in_ram` if the VAE runs on the CPU beside it. Of previews, the largest."""
    peak = 0
    for each in _decoded(workload):
        placement = placement_of(model, "vae", device, each.vae.precision)
        if (placement.hardware.device.type != device.type) == in_ram:
            peak = max(peak, weight_bytes(model, "vae", placement) + _vae_at_work(model, each, device))
    return peak


def ram_bytes(model: Model, workload: Workload, device: torch.device) -> int:
    """The RAM that a job on a GPU needs. Idle networks take more only while there is some to spare."""
    waiting = waiting_bytes(model, model.family.denoiser_roles, device)
    pixels = max((each.batch * each.frames * each.height * each.width for each in _decoded(workload)), default=0)
    decoding = pixels * _FRAME_BYTES + _decoding_bytes(model, workload, device, in_ram=True)
    if not workload.trained_values:
        return max(waiting_bytes(model, _text_roles(model), device), waiting, decoding)
    needs = estimate(model, workload, device)
    lent = needs.weights + needs.vae - (budget(model, device) or math.inf)
    # Between previews the VAE waits in RAM, and a checkpoint is a copy there of all but the gradients.
    saving = needs.optimizer - workload.trained_values * torch.float32.itemsize
    if previews := _decoded(workload):
        saving += weight_bytes(model, "vae", placement_of(model, "vae", device, previews[0].vae.precision))
    return waiting + max(decoding + round(max(0, lent)), saving)


def report_ram(needed: int, device: torch.device, report: Report) -> None:
    """It only warns, as the system can swap. On a CPU the estimate of the memory is that of the RAM."""
    if device.type == "cpu":
        return
    usable = residency.usable_ram()
    room = f"{usable / GB:.1f} GB that can be spared"
    if needed <= usable:
        report.engaged["RAM"] = f"estimated {needed / GB:.1f} GB, within the {room}"
    else:
        report.note(
            f"This job needs an estimated {needed / GB:.1f} GB of RAM, more than the {room}, so the system may swap: "
            "close other programs, or quantize the diffusion model and the text encoder."
        )


def _preset_bytes(model: Model) -> int | None:
    return None if model.accel.memory in ("auto", "off") else int(model.accel.memory.removesuffix("GB")) * GB


def budget(model: Model, device: torch.device) -> int | None:
    """The bytes that a workload may take, or None if there is no known limit. Idle networks count as free."""
    if model.accel.memory == "off":
        return None
    total = _preset_bytes(model) or model.placement(device).hardware.free_bytes
    return max(1, total - RESERVE - current_host().reserved) if total else None


def with_room(
    model: Model, role: str, at_work: int, device: torch.device, *, precision: str = "auto", held: int = 0
) -> Model:
    """So that idle networks leave only as far as this part's weights and `at_work` more bytes need.

    `held` bytes are on the device already, and no network's.
    """
    if device.type == "cpu":
        return model
    weights = weight_bytes(model, role, placement_of(model, role, device, precision))
    needed = weights + round(_MARGIN * at_work) + RESERVE + current_host().reserved
    settings = FittedSettings.of(model.accel)
    ceiling = (_preset_bytes(model) or math.inf) - held
    return replace(model, accel=replace(settings, room={**settings.room, role: needed}, ceiling=ceiling))


def with_room_for_text(model: Model, device: torch.device, groups: Sequence[Sequence[str]] = ()) -> Model:
    """With the fewest offloaded blocks that fit. `groups` are the encoders that work together: by default all."""
    groups = groups or [_text_roles(model)]
    limit = budget(model, device) or math.inf

    def with_count(count: int) -> Model:
        return replace(model, accel=replace(FittedSettings.of(model.accel), text_blocks=count))

    def fits(count: int) -> bool:
        each = with_count(count)
        totals = [sum(weight_bytes(each, role, placement_of(each, role, device)) for role in group) for group in groups]
        return max(totals) + _TEXT_AT_WORK <= limit

    roles = [role for group in groups for role in group]
    if roles and limit < math.inf and not fits(0):
        depth = max(len(model.blocks(role)) for role in roles)
        model = with_count(bisect_left(range(depth), True, key=fits))
    for role in roles:
        model = with_room(model, role, _TEXT_AT_WORK, device)
    return model


def as_the_host_asks(model: Model, depth: int, report: Report) -> Model:
    """`depth` is the most blocks that can be offloaded."""
    host = current_host()
    host.describe(report)
    if host.reserved and model.accel.memory == "off":
        report.note("The memory preset is off, so nothing was offloaded to leave the reserved VRAM free.")
    return replace(model, accel=replace(model.accel, offload_blocks=depth)) if host.offloads_all else model


def with_least_offload(model: Model, depth: int, fits: Callable[[Model], bool]) -> Model:
    """With the fewest offloaded blocks that fit, and no fewer than were asked for. All `depth` if none do."""
    if fits(model):
        return model

    def with_count(count: int) -> Model:
        return replace(model, accel=replace(model.accel, offload_blocks=count))

    asked = model.accel.offload_blocks
    more = bisect_left(range(asked, depth), True, key=lambda count: fits(with_count(count)))
    return with_count(asked + more)


def report_fit(model: Model, peak: int, limit: int, needs: str, remedy: str, report: Report) -> None:
    """A named preset that cannot be met is an error. `auto` warns and tries, as the estimate may be wrong."""
    preset = model.accel.memory
    room = f"{limit / GB:.1f} GB that {'the GPU' if preset == 'auto' else preset} leaves"
    if peak <= limit:
        report.engaged["memory"] = f"estimated {needs}, within the {room}"
        return
    problem = f"This job needs an estimated {needs}, more than the {room}: {remedy}."
    if preset != "auto":
        raise KilnError(problem)
    report.note(problem)


def fitted(model: Model, workload: Workload, device: torch.device, report: Report) -> tuple[Model, Workload]:
    """The least offload, and the largest VAE tile, that fit the memory preset. It never quantizes unasked."""
    model = as_the_host_asks(model, len(model.blocks("dit")), report)
    if workload.trained_values and model.accel.offload_blocks and not workload.checkpointing:
        workload = replace(workload, checkpointing=True)
        report.note("Gradient checkpointing was turned on, as offloaded blocks need it.")
    if not workload.trained_values:
        model = with_room_for_text(model, device)
    if (limit := budget(model, device)) is not None:
        model, workload = _within(limit, model, workload, device, report)
    if device.type == "cpu":
        return model, workload
    report_ram(ram_bytes(model, workload, device), device, report)
    needs = estimate(model, workload, device)
    if not workload.trained_values:  # Training has a use for all the room there is.
        for role in model.family.denoiser_roles:
            model = with_room(model, role, needs.activations, device)
    if decoded := _decoded(workload):
        at_work = max(_vae_at_work(model, each, device) for each in decoded)
        for role in {"vae", *model.family.start_roles} & set(model.components):
            model = with_room(model, role, at_work, device, precision=decoded[0].vae.precision, held=needs.optimizer)
    return model, workload


def _within(
    limit: int, model: Model, workload: Workload, device: torch.device, report: Report
) -> tuple[Model, Workload]:
    def fits(candidate: Model) -> bool:
        return estimate(candidate, workload, device).denoiser <= limit

    workload = _with_possible_previews(limit, model, workload, device, report)
    if not workload.checkpointing and not fits(model):
        workload = replace(workload, checkpointing=True)
        report.note("Gradient checkpointing was turned on to fit the memory.")
    model = with_least_offload(model, len(model.blocks("dit")), fits)
    needs = estimate(model, workload, device)
    for tile in SMALLER_TILES:
        if needs.vae > limit and not workload.trained_values and tile < (workload.vae_tile or math.inf):
            workload = replace(workload, vae_tile=tile)
            needs = estimate(model, workload, device)
            report.engaged["VAE tiles"] = f"{tile} px, to fit the memory (changes values slightly)"
    report_fit(model, needs.peak, limit, str(needs), _remedy(needs, workload), report)
    return model, workload


def _with_possible_previews(
    limit: int, model: Model, workload: Workload, device: torch.device, report: Report
) -> Workload:
    """A preview that fails ends nothing, so one that cannot fit neither refuses the run nor slows its steps."""
    least = replace(model, accel=replace(model.accel, offload_blocks=len(model.blocks("dit"))))
    possible = []
    for preview in workload.previews:
        needs = estimate(least, preview, device)
        peak = max(needs.denoiser, needs.vae) + _optimizer_bytes(workload)
        if peak <= limit:
            possible.append(preview)
        else:
            report.note(
                f"A preview of {preview.width}x{preview.height}x{preview.frames} needs an estimated "
                f"{peak / GB:.1f} GB, more than the {limit / GB:.1f} GB there are, and may fail: "
                "lower its size, or the cache's VAE tile."
            )
    return replace(workload, previews=tuple(possible))


def _remedy(needs: Estimate, workload: Workload) -> str:
    size = "resolution"
    if workload.frames > 1:
        size += " or frames"
    if workload.batch > 1:
        size += " or batch size"
    if needs.peak == needs.text_encoder:
        return "quantize the text encoder"
    if needs.peak == needs.vae:
        return f"lower the {size}, or quantize the VAE"
    largest = max(needs.weights, needs.activations, needs.optimizer)
    remedies = {needs.weights: "quantize the diffusion model", needs.optimizer: "lower the rank"}
    return remedies.get(largest, f"lower the {size}")
