"""Whether a job fits a device, from shapes alone, and what to change if it doesn't.

One part of a model is on the device at a time, so the peak is the largest of three: the text encoder, the diffusion
model at work, and the VAE at work. The factors below were counted with PyTorch's allocator on a CPU.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..accel.blocks import blocks_of
from ..accel.offload import spread
from ..accel.quantize import BYTES_PER_VALUE
from ..errors import KilnError
from ..report import Report
from .model import Model
from .staging import DevicePlacement

GB = 2**30
RESERVE = GB
"""For the driver, the desktop, library workspaces and fragmentation."""

# In multiples of the residual stream. Some intermediate values are fp32 in any case, hence the second number: bytes.
_FORWARD, _SAVED_PER_BLOCK, _BACKWARD = (13, 1), (22, 10), (26, 19)
_VAE_AT_WORK = 6
"""Tensors of the decoder's last and largest shape that are alive at once."""
_TRAINED_BYTES = 16
"""A value, its gradient and AdamW's two moments, in fp32."""
_SMALLER_TILES = (1024, 512, 256, 192, 128)


@dataclass(frozen=True)
class Workload:
    frames: int
    height: int
    width: int
    batch: int = 1
    start_image: bool = False
    branches: int = 1
    trained_values: int = 0
    """Of the adapter. 0 means sampling."""
    checkpointing: bool = True
    vae_tile: int | None = None
    """None if the job decodes nothing, 0 if it does so in one piece."""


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


def estimate(model: Model, job: Workload, device: torch.device) -> Estimate:
    stage, family = model.stage(device), model.family
    size = stage.dtype.itemsize
    latent = family.latent_shape(model.spec("vae"), job.frames, job.height, job.width)
    footprint = family.footprint(model.spec("dit"), latent, job.start_image, device, stage.dtype)
    depth = len(blocks_of(model.spec("dit").skeleton))

    def streams(factor: tuple[int, int]) -> int:
        return job.batch * footprint.stream * (factor[0] * size + factor[1])

    if not job.trained_values:
        activations = streams(_FORWARD) + depth * job.branches * footprint.kept_per_block * size
    elif job.checkpointing:
        activations = depth * streams((1, 0)) + streams(_BACKWARD)
    else:
        activations = depth * streams(_SAVED_PER_BLOCK) + streams(_BACKWARD) - streams(_SAVED_PER_BLOCK)
    decoding = 0 if job.vae_tile is None else weight_bytes(model, "vae", stage) + _decoding_values(model, job) * size
    if job.trained_values:  # A preview is decoded between two steps, with the diffusion model still in place.
        activations, decoding = max(activations, decoding), 0
    return Estimate(
        sum(weight_bytes(model, role, stage) for role in family.denoiser_roles),
        activations,
        job.trained_values * _TRAINED_BYTES,
        0 if job.trained_values else _text_bytes(model, stage),
        decoding,
    )


def weight_bytes(model: Model, role: str, stage: DevicePlacement) -> int:
    """What is on the device at once, with quantization, offload and LoRAs."""
    spec, converter = model.spec(role), stage.quantization(role, model.components[role])
    net, size, widest = spec.skeleton, stage.dtype.itemsize, 0
    sizes: dict[nn.Parameter, float] = {}
    for path, layer in net.named_modules():
        for name, parameter in layer.named_parameters(path, recurse=False):
            stored = spec.checkpoint.dtype(spec.naming(name).key).itemsize
            scheme = converter and converter.layers.scheme_of(path, layer, converter.scheme)
            each: float = size
            if parameter.ndim > 1 and scheme:
                each = BYTES_PER_VALUE[scheme]
            elif parameter.ndim > 1 and type(layer) is nn.Linear and (converter or stored == 1):
                each = min(stored, size)
            sizes[parameter] = each * parameter.numel()
            widest = max(widest, parameter.numel() * size * (each < size))
    blocks = [sum(sizes[parameter] for parameter in block.parameters()) for block in blocks_of(net)]
    waiting = [blocks[place] for place in spread(len(blocks), stage.offloaded_blocks(role, net))]
    visiting = sum(sorted(waiting)[-2:])  # The running block, and the next on its way.
    updates = (update for lora in model.loras for update in lora.updates if update.role == role)
    loras = sum(factor.numel() * size for update in updates for factor in update.factors.values())
    return round(sum(sizes.values()) - sum(waiting) + visiting + widest + loras)


def _text_bytes(model: Model, stage: DevicePlacement) -> int:
    return sum(weight_bytes(model, role, stage) for role in model.family.text_roles if role in model.components)


def _decoding_values(model: Model, job: Workload) -> int:
    convolutions = [m for m in model.spec("vae").skeleton.modules() if isinstance(m, nn.Conv2d | nn.Conv3d)]
    area = math.prod(min(side, job.vae_tile or side) for side in (job.height, job.width))
    return _VAE_AT_WORK * job.frames * area * convolutions[-1].in_channels


def budget(model: Model, device: torch.device) -> int | None:
    """The bytes that a job may take, or None if there is no known limit."""
    preset = model.accel.memory
    total = (
        model.stage(device).hardware.free_bytes if preset == "auto" else 0 if preset == "off" else int(preset[:-2]) * GB
    )
    return total - RESERVE if total else None


def with_room_for_text(model: Model, device: torch.device) -> Model:
    limit = budget(model, device)
    if limit is None or _text_bytes(model, model.stage(device)) <= limit:
        return model
    return replace(model, accel=replace(model.accel, offload_text_encoder=True))


def fitted(model: Model, job: Workload, device: torch.device, report: Report) -> tuple[Model, Workload]:
    """The least offload, and the largest VAE tile, that fit the memory preset. It never quantizes unasked.

    A named preset that cannot be met is an error. `auto` warns and tries, as the estimate may be wrong.
    """
    if job.trained_values and model.accel.offload_blocks and not job.checkpointing:
        job = replace(job, checkpointing=True)
        report.note("Gradient checkpointing was turned on, as offloaded blocks need it.")
    if (limit := budget(model, device)) is None:
        return model, job
    model = with_room_for_text(model, device)
    needs = estimate(model, job, device)
    if needs.denoiser > limit and not job.checkpointing:
        needs = estimate(model, job := replace(job, checkpointing=True), device)
        report.note("Gradient checkpointing was turned on to fit the memory.")
    depth = len(blocks_of(model.spec("dit").skeleton))
    while needs.denoiser > limit and (count := model.accel.offload_blocks) < depth:
        step = max(1, (needs.denoiser - limit) * (depth - count) // needs.weights)
        model = replace(model, accel=replace(model.accel, offload_blocks=min(depth, count + step)))
        needs = estimate(model, job, device)
    for tile in _SMALLER_TILES:
        if needs.vae > limit and tile < (job.vae_tile or math.inf):
            needs = estimate(model, job := replace(job, vae_tile=tile), device)
            report.engaged["VAE tiles"] = f"{tile} px, to fit the memory (changes values slightly)"
    room = f"{limit / GB:.1f} GB that {model.accel.memory if model.accel.memory != 'auto' else 'the GPU'} leaves"
    if needs.peak <= limit:
        report.engaged["memory"] = f"estimated {needs}, within the {room}"
        return model, job
    problem = f"This job needs an estimated {needs}, more than the {room}: {_remedy(needs, job)}."
    if model.accel.memory != "auto":
        raise KilnError(problem)
    report.note(problem)
    return model, job


def _remedy(needs: Estimate, job: Workload) -> str:
    size = " or ".join(["resolution", *["frames"] * (job.frames > 1), *["batch size"] * (job.batch > 1)])
    if needs.peak == needs.text_encoder:
        return "quantize the text encoder"
    if needs.peak == needs.vae:
        return f"lower the {size}, or quantize the VAE"
    largest = max(needs.weights, needs.activations, needs.optimizer)
    remedies = {needs.weights: "quantize the diffusion model", needs.optimizer: "lower the rank"}
    return remedies.get(largest, f"lower the {size}")
