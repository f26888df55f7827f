"""From a planned walk to its frames, which are handed over as they come."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..accel.step_cache.run import StepCacheRun
from ..devices import dtype_name
from ..families.sana_wm.bidirectional import Bidirectional
from ..families.sana_wm.refiner import refine
from ..families.sana_wm.shot import Shot
from ..families.sana_wm.start import encode_start
from ..families.sana_wm.streaming import TIMESTEPS, stream
from ..model.base import Loaded
from ..progress import Progress, silent
from ..report import Report
from ..sample.sampler import profile_file
from ..sample.solvers import euler
from ..settings.sana_wm import FPS, chunks
from .decoding import WalkDecoder
from .plan import WorldPlan
from .text import encode_for_refiner, encode_prompts


@dataclass(frozen=True)
class WorldResult:
    frames: int
    steps: int
    computed_steps: int
    """When streaming, both are summed over the chunks."""
    seconds: float
    """Of the whole run, loading included."""
    report: Report

    def describe(self) -> str:
        summary = (
            f"{self.frames} frames ({self.frames / FPS:.1f} s of video) in {self.seconds:.2f} s, "
            f"{self.computed_steps} of {self.steps} steps computed"
        )
        return self.report.text(summary)


@torch.no_grad()
def walk(
    plan: WorldPlan, take: Callable[[Tensor], None], *, profiles: Path | None = None, progress: Progress = silent
) -> WorldResult:
    """`take` is given each chunk as [frames, height, width, 3] in 0..1 on the CPU. Nothing here keeps one.

    `profiles` is the folder of step-cache profiles. Without one, nothing is looked up or saved.
    """
    began = time.perf_counter()
    settings = plan.workload.settings
    prompts = encode_prompts(plan, progress)
    refiner_prompt = encode_for_refiner(plan, progress) if plan.workload.refine else None
    with plan.model.use(["vae"], plan.device, progress, report=plan.report) as loaded:
        shot = Shot(settings, plan.camera, encode_start(loaded, plan.picture, settings), *prompts)

    decoder = WalkDecoder(plan, take, progress)
    if settings.streaming:
        _stream(plan, shot, refiner_prompt, decoder, progress)
        steps = computed = len(chunks(shot.latent_frames)) * (len(TIMESTEPS) - 1)
    else:
        latent, computed = _denoise(plan, shot, profiles, progress)
        if refiner_prompt is not None:
            with plan.model.use(["refiner"], plan.device, progress, report=plan.report) as loaded:
                (latent,) = refine(loaded, [latent], refiner_prompt, settings.seed, plan.report, progress)
        decoder.decode(latent)
        steps = settings.steps
    return WorldResult(shot.frames, steps, computed, time.perf_counter() - began, plan.report)


def _stream(
    plan: WorldPlan, shot: Shot, refiner_prompt: Tensor | None, decoder: WalkDecoder, progress: Progress
) -> None:
    position = (0, 1)

    def steady(stage: str, done: int, total: int) -> None:
        """One bar for the walk. The stages within a chunk only listen for a cancel."""
        nonlocal position
        position = (done, total) if stage == "Sampling" else position
        progress("Sampling", *position)

    with plan.model.use([*plan.workload.denoisers, "vae"], plan.device, progress, report=plan.report) as loaded:
        _report_dit(plan, loaded)
        decoder.drain(stream(loaded, shot, plan.report, steady, refiner_prompt, decoder.live))
    decoder.finish()


def _denoise(plan: WorldPlan, shot: Shot, profiles: Path | None, progress: Progress) -> tuple[Tensor, int]:
    """The whole latent, and how many steps were computed for it."""
    model = plan.model
    with model.use(["dit"], plan.device, progress, report=plan.report) as loaded:
        _report_dit(plan, loaded)
        run = Bidirectional(loaded, shot, plan.report)
        file = profile_file(model, profiles) if profiles and model.step_cache else None
        cache = StepCacheRun(model.step_cache, run.sigmas, file, plan.report)

        def velocity(latent: Tensor, step: int) -> Tensor:
            around = partial(cache.blocks, step, range(1 + shot.settings.guided))
            guided = run.guide(cache.velocities(step, "prompts", latent, partial(run.branches, latent, step, around)))
            cache.observe(step, latent, guided)
            return guided

        latent = cache.corrected(run.run(progress, cache.around(euler, velocity)))
    cache.finish()
    return latent, cache.computed_steps


def _report_dit(plan: WorldPlan, loaded: Loaded) -> None:
    """What the placement reports holds for other families' blocks, and only in part for these."""
    report = plan.report
    tier = plan.model.accel.tier
    placement = plan.model.placement(plan.device)
    report.engaged["precision"] = f"{dtype_name(loaded.dtype)} on {plan.device}"
    if placement.rounds_activations("dit", placement.quantization("dit", plan.model.components["dit"])):
        report.note("The DiT's feed-forward is made of convolutions, which keep 8-bit weights but multiply in full.")
    if tier in ("compile", "max"):
        report.note("Only the DiT is compiled, and not its self-attention, whose scans the gate has to see.")
    if tier == "max":
        report.not_engaged["fused QKV"] = "the main branch's projections are one layer already"
