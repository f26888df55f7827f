"""Whether a walk fits a device, from shapes alone, and what to change if it doesn't.

Streaming holds the DiT, the refiner and the VAE together, each with its state. The other mode takes them in turn.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from ..accel.blocks import blocks_of
from ..errors import KilnError
from ..families.sana_wm import footprint
from ..families.sana_wm.parts.dit import REFINER_TEXT_ROLES
from ..model.memory import GB, budget, weight_bytes
from ..model.model import Model
from ..report import Report
from ..settings.sana_wm import CELL, CHUNK, STRIDE, WorldSettings

_TILES = (1024, 768, 512, 384, 256)
_TEXT, _VAE = "text encoder", "VAE"


@dataclass(frozen=True)
class WorldWorkload:
    settings: WorldSettings
    frames: int
    refine: bool = False
    vae_tile: int = 0

    @property
    def denoisers(self) -> list[str]:
        return ["dit", "refiner"] if self.refine else ["dit"]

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


def estimate(model: Model, job: WorldWorkload, device: torch.device) -> dict[str, Phase]:
    stage, settings = model.stage(device), job.settings
    size, dit = stage.dtype.itemsize, model.spec("dit")
    channels, frames, *grid = model.family.latent_shape(model.spec("vae"), job.frames, settings.height, settings.width)

    def weights(*roles: str) -> int:
        return sum(weight_bytes(model, role, stage) for role in roles)

    at_once = CHUNK + 1 if settings.streaming else frames
    one = model.family.footprint(dit, (channels, at_once, *grid), True, device, stage.dtype)
    stream = one.stream * (1 + settings.guided)
    if settings.streaming:
        state = len(blocks_of(dit.skeleton)) * one.kept_per_block * size
    else:
        state = stream * size * (model.step_cache is not None)
    phases = {"DiT": Phase(weights("dit"), state, footprint.dit_at_work(stream, size, streaming=settings.streaming))}
    if job.refine:
        needs = footprint.refiner_bytes(model.spec("refiner"), (channels, frames, *grid), size)
        phases["refiner"] = Phase(weights("refiner"), *needs)
    phases[_VAE] = Phase(weights("vae"), *_decoding(model, job, device, size))
    if settings.streaming:
        held, carried, at_work = zip(*(vars(phase).values() for phase in phases.values()), strict=True)
        phases = {"stream": Phase(sum(held), sum(carried), max(at_work))}
    text = max(weights("text_encoder"), weights(*REFINER_TEXT_ROLES) if job.refine else 0)
    return phases | {_TEXT: Phase(text)}


def _decoding(model: Model, job: WorldWorkload, device: torch.device, size: int) -> tuple[int, int]:
    vae, sides = model.spec("vae"), (job.settings.height, job.settings.width)
    frame = math.prod(sides) * 3 * 4 * (device.type == "cpu")  # Elsewhere finished frames leave the device.
    if job.causal(model):
        cells = math.prod(sides) // CELL**2
        at_work = footprint.decoder_at_work(vae, cells, STRIDE, size)
        return footprint.decoder_state(vae, cells, size), at_work + (CHUNK - 1) * STRIDE * frame
    cells = math.prod(min(side, job.vae_tile or side) // CELL for side in sides)
    return 0, footprint.decoder_at_work(vae, cells, job.frames, size) + job.frames * frame * bool(job.vae_tile)


def fitted(model: Model, job: WorldWorkload, device: torch.device, report: Report) -> tuple[Model, WorldWorkload]:
    """The least offload, and the largest VAE tile, that fit the memory preset. It never quantizes unasked.

    A named preset that cannot be met is an error. `auto` warns and tries, as the estimate may be wrong.
    """
    limit, phases = budget(model, device), estimate(model, job, device)
    if limit is not None:
        if phases[_TEXT].total > limit:
            model = replace(model, accel=replace(model.accel, offload_text_encoder=True))
        model = _offloaded(model, job, device, limit)
        for tile in () if job.causal(model) else _TILES:
            if tile < (job.vae_tile or math.inf) and estimate(model, job, device)[_VAE].total > limit:
                job = replace(job, vae_tile=tile)
        phases = estimate(model, job, device)
    name = max(phases, key=lambda name: phases[name].total)
    needs, preset = f"{phases[name]} for the {name}", model.accel.memory
    if limit is None:
        report.engaged["memory"] = f"estimated {needs}"
        return model, job
    room = f"{limit / GB:.1f} GB that {'the GPU' if preset == 'auto' else preset} leaves"
    if phases[name].total <= limit:
        report.engaged["memory"] = f"estimated {needs}, within the {room}"
        return model, job
    problem = f"This walk needs an estimated {needs}, more than the {room}: {_remedy(name, job)}."
    if preset != "auto":
        raise KilnError(problem)
    report.note(problem)
    return model, job


def _offloaded(model: Model, job: WorldWorkload, device: torch.device, limit: int) -> Model:
    """With the fewest blocks in RAM that fit, by bisection. One count serves the DiT and the refiner."""

    def with_count(count: int) -> Model:
        return replace(model, accel=replace(model.accel, offload_blocks=count))

    def fits(count: int) -> bool:
        phases = estimate(with_count(count), job, device)
        return all(phase.total <= limit for name, phase in phases.items() if name not in (_TEXT, _VAE))

    least = model.accel.offload_blocks
    depth = max(len(blocks_of(model.spec(role).skeleton)) for role in job.denoisers)
    return model if fits(least) else with_count(least + bisect_left(range(least, depth), True, key=fits))


def _remedy(phase: str, job: WorldWorkload) -> str:
    if phase == _TEXT:
        return "quantize the text encoder"
    smaller = "lower the resolution" if job.settings.streaming else "lower the resolution or the frames"
    return f"turn refine off, or {smaller}" if job.refine and phase in ("stream", "refiner") else smaller
