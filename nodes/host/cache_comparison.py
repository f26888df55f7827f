"""The step cache beside the full run and fewer steps, on the user's own stock model and sampling call."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.samplers
import comfy.utils
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.media.charts import labelled_rows, to_image
from ...core.sample.measure import psnr

_WORTHWHILE_DB = 1.0
_PICTURE_HEIGHT = 512
_LEAST_HEIGHT = 256


@dataclass(frozen=True)
class Comparison:
    latent: Tensor
    """The step cache's."""
    lines: list[str]
    picture: Image.Image


def compare(
    guider: Any,
    plain: Callable[..., Tensor],
    cached: Callable[[], tuple[Tensor, int]],
    sigmas: Tensor,
    shapes: Sequence[Sequence[int]],
    vae: Any,
) -> Comparison:
    """`plain` samples without the cache, and takes other `sigmas` or another `sampler`."""
    schedule = sigmas.tolist()
    _timed(guider, lambda: plain(sigmas=sigmas[[0, -1]], sampler=comfy.samplers.sampler_object("euler")))  # Loads it.
    full, full_seconds = _timed(guider, lambda: plain(sigmas=sigmas.clone()))  # UniPC writes to them.
    (ours, steps), our_seconds = _timed(guider, cached)
    shorter = _shorter(guider.model_patcher, schedule, max(2, steps))
    fewer, fewer_seconds = _timed(guider, lambda: plain(sigmas=torch.tensor(shorter)))

    reference, *sounds = _streams(full, shapes, vae)
    labels = [f"All {len(schedule) - 1} steps: {full_seconds:.2f} s"]
    pictures, scores = [_last_frame(reference)], []
    for title, latent, seconds in (
        (f"Step cache, {steps} steps", ours, our_seconds),
        (f"Just {len(shorter) - 1} steps", fewer, fewer_seconds),
    ):
        pixels, *others = _streams(latent, shapes, vae)
        scores.append(psnr(pixels, reference))
        heard = "".join(f", sound {_snr(own, whole):.1f} dB" for own, whole in zip(others, sounds, strict=True))
        labels.append(f"{title}: {seconds:.2f} s, {scores[-1]:.1f} dB{heard}")
        pictures.append(_last_frame(pixels))
    height = max(_LEAST_HEIGHT, min(_PICTURE_HEIGHT, pictures[0].height))
    panels = [labelled_rows([(label, [picture])], height) for label, picture in zip(labels, pictures, strict=True)]
    lead = scores[0] - scores[1]
    verdict = f"The step cache came {lead:.1f} dB closer to the full run than fewer steps."
    if steps == len(schedule) - 1:
        verdict = "No step was skipped in this run, so it shows nothing of the step cache."
    elif lead < _WORTHWHILE_DB:
        verdict = f"Simply taking {steps} steps did as well: raise the budget, or lower the step count instead."
    return Comparison(ours, [verdict, *labels], labelled_rows([("", panels)]))


def _shorter(patcher: Any, sigmas: Sequence[float], steps: int) -> list[float]:
    """What KSampler makes of `steps`, if `sigmas` are one of its whole schedules. Any other is resampled."""
    own = torch.tensor(sigmas)
    # For UniPC and a few others, KSampler leaves a level out.
    for sampler, scheduler in itertools.product(("euler", "uni_pc"), comfy.samplers.SCHEDULER_NAMES):
        schedule = partial(comfy.samplers.KSampler, patcher, device="cpu", sampler=sampler, scheduler=scheduler)
        known = schedule(len(sigmas) - 1).sigmas.to(own)
        if known.shape == own.shape and torch.allclose(known, own):
            return schedule(steps).sigmas.tolist()
    return np.interp(np.linspace(0, len(sigmas) - 1, steps + 1), np.arange(len(sigmas)), sigmas).tolist()


def _timed(guider: Any, sample: Callable[[], Any]) -> tuple[Any, float]:
    """Sampling changes the guider's conditionings and may draw from the global generator, so both are put back."""
    conds, device = guider.conds, guider.model_patcher.load_device
    guider.conds = {name: [cond.copy() for cond in branch] for name, branch in conds.items()}
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        began = time.perf_counter()
        result = sample()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds = time.perf_counter() - began
    guider.conds = conds
    return result, seconds


def _streams(latent: Tensor, shapes: Sequence[Sequence[int]], vae: Any) -> list[Tensor]:
    """The pixels, and then the latent of each other stream."""
    first, *others = comfy.utils.unpack_latents(latent, shapes) if len(shapes) > 1 else [latent]
    return [vae.decode(first).float().cpu(), *others]


def _last_frame(pixels: Tensor) -> Image.Image:
    """Of the first sample. Differences have had longest to grow there."""
    return to_image((pixels[0, -1] if pixels.ndim == 5 else pixels[0])[..., :3].clamp(0, 1))


def _snr(latent: Tensor, reference: Tensor) -> float:
    return 20 * (reference.norm() / (latent - reference).norm().clamp_min(1e-5)).log10().item()
