"""Whether a workload fits a device, from shapes alone, and what to change if it doesn't.

One part of a model is on the device at a time, so the peak is the largest of three: the text encoder, the diffusion
model at work, and the VAE at work.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..accel.quantize import BYTES_PER_VALUE
from ..errors import KilnError
from ..report import Report
from ..settings.workload import Workload
from .activations import activation_bytes
from .model import Model
from .placement import DevicePlacement
from .vae_memory import vae_bytes

GB = 2**30
RESERVE = GB
"""For the driver, the desktop, library workspaces and fragmentation."""

_TRAINED_BYTES = 16
"""A value, its gradient and AdamW's two moments, in fp32."""
_SMALLER_TILES = (1024, 512, 256, 192, 128)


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
    activations = activation_bytes(model, workload, placement)
    decoding = _decoding_bytes(model, workload, placement)
    if not workload.trained_values:
        return Estimate(weights, activations, optimizer=0, text_encoder=_text_bytes(model, placement), vae=decoding)
    # A preview is decoded between two steps, with the diffusion model still in place.
    activations = max(activations, decoding)
    state = workload.trained_values * (_TRAINED_BYTES + workload.averaged * torch.float32.itemsize)
    return Estimate(weights, activations, optimizer=state, text_encoder=0, vae=0)


def weight_bytes(model: Model, role: str, placement: DevicePlacement) -> int:
    """What is on the device at once, with quantization, offload and LoRAs."""
    spec = model.spec(role)
    converter = placement.quantization(role, model.components[role])
    size = placement.dtype.itemsize
    sizes: dict[nn.Parameter, float] = {}
    dequantized = 0  # One layer at a time has a dense copy.
    for path, layer in spec.skeleton.named_modules():
        scheme = converter and converter.layers.scheme_of(path, layer, converter.scheme)
        for name, parameter in layer.named_parameters(path, recurse=False):
            stored = spec.checkpoint.dtype(spec.naming(name).key).itemsize
            each: float = size
            if parameter.ndim > 1 and scheme:
                each = BYTES_PER_VALUE[scheme]
            elif parameter.ndim > 1 and type(layer) is nn.Linear and (converter or stored == 1):
                each = min(stored, size)
            sizes[parameter] = each * parameter.numel()
            if each < size:
                dequantized = max(dequantized, size * parameter.numel())
    offloaded = placement.offloaded_blocks(role, spec.skeleton)
    waiting = [sum(sizes[parameter] for parameter in block.parameters()) for block in offloaded]
    visiting = sum(sorted(waiting)[-2:])  # The running block, and the next on its way.
    updates = (update for lora in model.loras for update in lora.updates if update.role == role)
    loras = sum(factor.numel() * size for update in updates for factor in update.factors.values())
    return round(sum(sizes.values()) - sum(waiting) + visiting + dequantized + loras)


def _text_bytes(model: Model, placement: DevicePlacement) -> int:
    return sum(weight_bytes(model, role, placement) for role in model.family.text_roles if role in model.components)


def _decoding_bytes(model: Model, workload: Workload, placement: DevicePlacement) -> int:
    if workload.vae_tile is None:
        return 0
    return weight_bytes(model, "vae", placement) + vae_bytes(model, workload, placement)


def budget(model: Model, device: torch.device) -> int | None:
    """The bytes that a workload may take, or None if there is no known limit."""
    preset = model.accel.memory
    if preset == "off":
        return None
    total = model.placement(device).hardware.free_bytes if preset == "auto" else int(preset.removesuffix("GB")) * GB
    return total - RESERVE if total else None


def with_room_for_text(model: Model, device: torch.device) -> Model:
    limit = budget(model, device)
    if limit is None or _text_bytes(model, model.placement(device)) <= limit:
        return model
    return replace(model, accel=replace(model.accel, offload_text_encoder=True))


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
    if workload.trained_values and model.accel.offload_blocks and not workload.checkpointing:
        workload = replace(workload, checkpointing=True)
        report.note("Gradient checkpointing was turned on, as offloaded blocks need it.")
    if (limit := budget(model, device)) is None:
        return model, workload

    def fits(candidate: Model) -> bool:
        return estimate(candidate, workload, device).denoiser <= limit

    model = with_room_for_text(model, device)
    if not workload.checkpointing and not fits(model):
        workload = replace(workload, checkpointing=True)
        report.note("Gradient checkpointing was turned on to fit the memory.")
    model = with_least_offload(model, len(model.blocks("dit")), fits)
    needs = estimate(model, workload, device)
    for tile in _SMALLER_TILES:
        if needs.vae > limit and tile < (workload.vae_tile or math.inf):
            workload = replace(workload, vae_tile=tile)
            needs = estimate(model, workload, device)
            report.engaged["VAE tiles"] = f"{tile} px, to fit the memory (changes values slightly)"
    report_fit(model, needs.peak, limit, str(needs), _remedy(needs, workload), report)
    return model, workload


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
