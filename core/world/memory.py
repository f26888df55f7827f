"""Whether a walk fits a device, from shapes alone, and what to change if it doesn't.

Streaming holds the DiT, the refiner and the VAE together, each with its state. The other mode takes them in turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..families.sana_wm import footprint
from ..families.sana_wm.parts.roles import REFINER_TEXT_ROLES
from ..model import memory
from ..model.memory import GB, budget, report_fit, weight_bytes, with_least_offload
from ..model.model import Model
from ..report import Report
from ..settings.sana_wm import CELL, CHUNK, STRIDE, WorldSettings

_TILES = (1024, 768, 512, 384, 256)
_TEXT = "text encoder"
_VAE = "VAE"


@dataclass(frozen=True)
class WorldWorkload:
    settings: WorldSettings
    frames: int
    refine: bool = False
    vae_tile: int = 0

    @property
    def denoisers(self) -> list[str]:
        return ["dit", "refiner"] if self.refine else ["dit"]

    @property
    def text_encoders(self) -> list[Sequence[str]]:
        """Each group works on its own."""
        return [["text_encoder"], REFINER_TEXT_ROLES] if self.refine else [["text_encoder"]]

    def causal(self, model: Model) -> bool:
        """Whether it is decoded a latent frame at a time."""
        return self.settings.streaming or model.spec("vae").settings.decoder_causal


@dataclass(frozen=True)
class Phase:
    """What is on the device at one time, in bytes."""

    weights: int
    state: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.state + self.activations

    def __str__(self) -> str:
        unit, scale = ("GB", GB) if self.total >= GB else ("MB", 2**20)
        parts = ", ".join(f"{name} {size / scale:.1f}" for name, size in vars(self).items() if size)
        return f"{self.total / scale:.1f} {unit} ({parts})"


def estimate(model: Model, workload: WorldWorkload, device: torch.device) -> dict[str, Phase]:
    settings = workload.settings
    placement = model.placement(device)
    size = placement.dtype.itemsize
    channels, frames, *grid = model.family.latent_shape(
        model.spec("vae"), workload.frames, settings.height, settings.width
    )

    def weights(*roles: str) -> int:
        return sum(weight_bytes(model, role, memory.placement_of(model, role, device)) for role in roles)

    at_once = CHUNK + 1 if settings.streaming else frames
    one = model.family.footprint(model.spec("dit"), (channels, at_once, *grid), True, device, placement.dtype)
    stream = one.stream * (1 + settings.guided)
    if settings.streaming:
        state = len(model.blocks("dit")) * one.kept_per_block * size
    else:
        state = stream * size if model.step_cache and model.step_cache.method != "adaptive" else 0
    phases = {"DiT": Phase(weights("dit"), state, footprint.dit_at_work(stream, size, streaming=settings.streaming))}
    if workload.refine:
        needs = footprint.refiner_bytes(model.spec("refiner"), (channels, frames, *grid), size)
        phases["refiner"] = Phase(weights("refiner"), *needs)
    vae = placement if settings.streaming else memory.placement_of(model, "vae", device)
    if vae.hardware.device.type == device.type:
        phases[_VAE] = Phase(weight_bytes(model, "vae", vae), *_decoding(model, workload, device, vae.dtype.itemsize))
    else:
        phases[_VAE] = Phase(0)
    if settings.streaming:
        held, carried, at_work = zip(*(vars(phase).values() for phase in phases.values()), strict=True)
        phases = {"stream": Phase(sum(held), sum(carried), max(at_work))}
    text = max(weights(*roles) for roles in workload.text_encoders)
    return phases | {_TEXT: Phase(text)}


def _decoding(model: Model, workload: WorldWorkload, device: torch.device, size: int) -> tuple[int, int]:
    vae = model.spec("vae")
    sides = workload.settings.height, workload.settings.width
    frame = math.prod(sides) * 3 * 4 if device.type == "cpu" else 0  # Elsewhere finished frames leave the device.
    if workload.causal(model):
        cells = math.prod(sides) // CELL**2
        at_work = footprint.decoder_at_work(vae, cells, STRIDE, size)
        return footprint.decoder_state(vae, cells, size), at_work + (CHUNK - 1) * STRIDE * frame
    cells = math.prod(min(side, workload.vae_tile or side) // CELL for side in sides)
    assembled = workload.frames * frame if workload.vae_tile else 0
    return 0, footprint.decoder_at_work(vae, cells, workload.frames, size) + assembled


def fitted(model: Model, workload: WorldWorkload, device: torch.device, report: Report) -> tuple[Model, WorldWorkload]:
    """The least offload, and the largest VAE tile, that fit the memory preset. It never quantizes unasked."""
    depth = max(len(model.blocks(role)) for role in workload.denoisers)
    model = memory.with_room_for_text(memory.as_the_host_asks(model, depth, report), device, workload.text_encoders)
    limit = budget(model, device)
    if limit is not None:
        model = _offloaded(model, workload, device, limit, depth)
        workload = _tiled(model, workload, device, limit)
    phases = estimate(model, workload, device)
    name, peak = max(phases.items(), key=lambda item: item[1].total)
    needs = f"{peak} for the {name}"
    if limit is None:
        report.engaged["memory"] = f"estimated {needs}"
    else:
        report_fit(model, peak.total, limit, needs, _remedy(name, workload), report)
    memory.report_ram(_ram_bytes(model, workload, device), device, report)
    for role in (*workload.denoisers, "vae"):
        phase = phases.get("stream") or phases[{"dit": "DiT", "vae": _VAE}.get(role, role)]
        model = memory.with_room(model, role, phase.state + phase.activations, device)
    return model, workload


def _ram_bytes(model: Model, workload: WorldWorkload, device: torch.device) -> int:
    together = [workload.denoisers] if workload.settings.streaming else [[role] for role in workload.denoisers]
    return max(memory.waiting_bytes(model, roles, device) for roles in (*together, *workload.text_encoders))


def _offloaded(model: Model, workload: WorldWorkload, device: torch.device, limit: int, depth: int) -> Model:
    """One count of blocks serves the DiT and the refiner."""

    def fits(candidate: Model) -> bool:
        phases = estimate(candidate, workload, device)
        return all(phase.total <= limit for name, phase in phases.items() if name not in (_TEXT, _VAE))

    return with_least_offload(model, depth, fits)


def _tiled(model: Model, workload: WorldWorkload, device: torch.device, limit: int) -> WorldWorkload:
    if workload.causal(model):
        return workload
    for tile in _TILES:
        if tile < (workload.vae_tile or math.inf) and estimate(model, workload, device)[_VAE].total > limit:
            workload = replace(workload, vae_tile=tile)
    return workload


def _remedy(phase: str, workload: WorldWorkload) -> str:
    if phase == _TEXT:
        return "quantize the text encoder"
    smaller = "lower the resolution" if workload.settings.streaming else "lower the resolution or the frames"
    return f"turn refine off, or {smaller}" if workload.refine and phase in ("stream", "refiner") else smaller
