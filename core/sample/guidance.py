"""The model calls of one step: a branch per prompt, in turn on one device or at once on two."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from ..accel.hardware import describe, other_gpus
from ..accel.parallel import choose_second
from ..accel.step_cache.run import StepCacheRun
from ..model import memory
from ..model.base import Denoiser, Tensors
from ..model.model import Model
from ..progress import Progress
from ..report import Report

CFG_PARALLEL = "CFG parallel"


@contextmanager
def second_denoiser(
    model: Model, workload: memory.Workload, device: torch.device, report: Report, progress: Progress
) -> Iterator[Denoiser | None]:
    """A replica of the same recipe on another GPU, if one is asked for and suits. It chooses its own kernels."""
    second = None
    if model.accel.cfg_parallel != "off":
        first = describe(device)
        needed = memory.estimate(model, workload, device).denoiser + memory.RESERVE
        second, why = choose_second(model.accel, first, other_gpus(first), needed, workload.branches > 1)
        if second is None:
            report.not_engaged[CFG_PARALLEL] = why
        else:
            report.engaged[CFG_PARALLEL] = f"the negative prompt runs on {second} ({why})"
    if second is None:
        yield None
        return
    with model.replica().use(model.family.denoiser_roles, second.device, progress, report=report) as loaded:
        yield model.family.denoiser(loaded, report)


@contextmanager
def branches(
    denoiser: Denoiser, second: Denoiser | None, conditions: Sequence[Tensors], cache: StepCacheRun
) -> Iterator[Callable[[Tensor, int], list[Tensor]]]:
    """Each branch is a call of its own, so prompts of unequal length need no mask. A prompt goes to its device once."""
    denoisers = [denoiser, second or denoiser][: len(conditions)]
    prepared = [own.prepare([condition]) for own, condition in zip(denoisers, conditions, strict=True)]

    def branch(number: int, x: Tensor, step: int) -> Tensor:
        own = denoisers[number]
        device = own.loaded.device
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            sigma, following = (torch.full((len(x),), level, device=device) for level in cache.sigmas[step : step + 2])
            around = partial(cache.blocks, step, [number])
            return own(x.to(device), sigma, prepared[number], next_sigma=following, around=around).to(x.device)

    def both(x: Tensor, step: int) -> list[Tensor]:
        # Compiling and tuning happen in the first two steps, and are not safe across threads.
        if second is None or step < 2:
            return [branch(number, x, step) for number in range(len(conditions))]
        negative = pool.submit(torch.inference_mode(torch.is_inference_mode_enabled())(branch), 1, x, step)
        try:
            return [branch(0, x, step), negative.result()]
        finally:
            wait([negative])

    with ThreadPoolExecutor(1, "framekiln-cfg") as pool:
        yield both
