"""From a request to pictures or clips."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .. import schedule
from ..accel.step_cache.profiles import ProfileFile
from ..accel.step_cache.run import StepCacheRun
from ..devices import dtype_name
from ..errors import KilnError
from ..model import memory, vae
from ..model.base import Denoiser, Tensors
from ..model.model import Model
from ..progress import Progress, silent
from ..report import Report
from ..settings.declaring import filled_in
from ..settings.request import Request
from ..weights.lora import report_loras
from .conditions import encode_conditions
from .decoding import decode_all
from .guidance import branches, second_denoiser
from .keeping import holding
from .solvers import SOLVERS

OnEstimate = Callable[[Tensor], None]
"""Given each step's estimate of the finished latent, in model space."""


@dataclass(frozen=True)
class Result:
    pixels: Tensor
    """[batch, frames, height, width, 3] in 0..1."""
    latent: Tensor
    """Raw, as a LATENT socket carries it."""
    steps: int
    computed_steps: int
    seconds: float
    """Of the denoising steps alone."""
    report: Report

    def describe(self) -> str:
        return self.report.text(f"{self.computed_steps} of {self.steps} steps computed in {self.seconds:.2f} s")


@torch.no_grad()
def sample(
    model: Model,
    request: Request,
    device: torch.device,
    *,
    profiles: Path | None = None,
    progress: Progress = silent,
    on_estimate: OnEstimate | None = None,
) -> Result:
    """`profiles` is the folder of step-cache profiles. Without one, nothing is looked up or saved.

    If decoding fails, the error is an `UndecodedError`, which holds the latent.
    """
    asked, request = request, request.filled(model.defaults)
    family = model.family
    report = Report(defaults=filled_in(asked, request))
    assert request.frames and request.height and request.width and request.steps and request.shift
    _check(model, request)
    if request.negative and request.cfg == 1:
        report.not_engaged["negative"] = "at CFG 1 there is no guidance"
    shape = family.latent_shape(model.spec("vae"), request.frames, request.height, request.width)
    sigmas = schedule.sigmas(request.steps, request.shift)
    file = profile_file(model, profiles) if profiles and model.step_cache else None
    cache = StepCacheRun(model.step_cache, sigmas, file, report)
    workload = memory.Workload(
        request.frames,
        request.height,
        request.width,
        request.batch,
        start_image=request.start_image is not None,
        branches=1 if request.cfg == 1 else 2,
        vae_tile=vae.resolved(model, request.vae).tile,
    )
    model, workload = memory.fitted(model, workload, device, report)
    request = replace(request, vae=replace(request.vae, tile=workload.vae_tile))
    conditions = encode_conditions(model, request, device, progress, report)

    # Drawn as the host draws it, so that a seed means the same here and in KSampler.
    noise = torch.randn(request.batch, *shape, generator=torch.Generator().manual_seed(request.seed))
    with (
        model.use(family.denoiser_roles, device, progress, report=report) as loaded,
        second_denoiser(model, workload, device, report, progress) as second,
    ):
        report.engaged["precision"] = f"{dtype_name(loaded.dtype)} on {device}"
        report_loras(model.loras, report)
        began = time.perf_counter()
        latent = denoise(
            family.denoiser(loaded, report), conditions, noise.to(device), request, cache, progress, second, on_estimate
        ).cpu()
        seconds = time.perf_counter() - began
    if not latent.isfinite().all():
        raise KilnError(
            f"The diffusion model {model.name} gave NaN or infinite values, so nothing was saved: "
            "set its precision to fp32, or lower the LoRA strength."
        )
    with holding(raw := model.to_raw(latent)):
        cache.finish()
        pixels = decode_all(model, latent, request.vae, device, report, progress)
    return Result(pixels, raw, len(sigmas) - 1, cache.computed_steps, seconds, report)


def profile_file(model: Model, folder: Path) -> ProfileFile:
    """Keyed to the base weights, so that trying another LoRA or strength needs no new calibration."""
    return ProfileFile(folder, model.identity(model.family.denoiser_roles, loras=False), model.name)


def denoise(
    denoiser: Denoiser,
    conditions: Sequence[Tensors],
    noise: Tensor,
    request: Request,
    cache: StepCacheRun,
    progress: Progress = silent,
    second: Denoiser | None = None,
    on_estimate: OnEstimate | None = None,
) -> Tensor:
    """`second` takes the negative prompt, at the same time."""
    with branches(denoiser, second, conditions, cache) as compute:

        def guide(x: Tensor, step: int) -> Tensor:
            wanted, *unwanted = cache.velocities(step, "prompts", x, partial(compute, x, step))
            guided = unwanted[0] + (wanted - unwanted[0]) * (request.cfg or 0) if unwanted else wanted
            cache.observe(step, x, guided)
            return guided

        solver = SOLVERS[request.solver]
        cached = cache.around(solver, guide)

        def velocity(x: Tensor, step: int) -> Tensor:
            progress("Sampling", step, len(cache.sigmas) - 1)
            guided = cached(x, step)
            if on_estimate:
                on_estimate(x - cache.sigmas[step] * guided)
            return guided

        return cache.corrected(solver(velocity, noise, cache.sigmas))


def _check(model: Model, request: Request) -> None:
    family = model.family
    family.require_prompt_sampling()
    request.require_fit(model.media)
    if not family.video and request.frames != 1:
        raise KilnError(f"{family.title} makes pictures, but {request.frames} frames were asked for: set frames to 1.")
    if request.start_image is not None and not family.start_roles:
        raise KilnError(f"{family.title} takes no start image: leave it out.")
    start_roles = family.start_roles if request.start_image is not None else ()
    model.check([*family.denoiser_roles, *family.text_roles, "vae", *start_roles])
