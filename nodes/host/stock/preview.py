"""Previews by the nodes that a workflow would use: Load LoRA, KSampler and VAE Decode."""

from typing import Any, NamedTuple

import comfy.model_management
import comfy.nested_tensor
import comfy.sample
import comfy.samplers
import numpy as np
import torch
from PIL.Image import Image

from ....core.cache.encoders import Given
from ....core.progress import Progress
from ....core.report import Report
from ....core.settings.request import Request
from ....core.train.trainable import Sampled
from .encoders import StockEncoders
from .model import StockModel

SAMPLER = "euler"


class Encoded(NamedTuple):
    positive: list[Any]
    negative: list[Any]
    latent: Any
    """A LATENT that holds the start frame, or None."""


def encode(encoders: StockEncoders, request: Request) -> Encoded:
    assert request.frames and request.height and request.width
    start = _pixels(request.start_image) if request.start_image else None
    given = Given(request.frames, request.height, request.width, start, tuple(map(_pixels, request.references)))
    (positive, latent), (negative, _) = (
        encoders.conditioned(text, given) for text in (request.prompt, request.negative)
    )
    return Encoded(positive, negative, latent)


def _pixels(picture: Image) -> torch.Tensor:
    return torch.from_numpy(np.array(picture))[None]


@torch.inference_mode()
def sample(
    stock: StockModel,
    encoders: StockEncoders,
    request: Request,
    encoded: Encoded,
    progress: Progress,
    report: Report | None = None,
) -> Sampled:
    assert request.frames and request.height and request.width and request.steps
    steps, scheduler = request.steps, stock.recipe.preview_scheduler
    latent = stock.host_latent(torch.zeros(1, *stock.latent_shape(request.frames, request.height, request.width)))
    latent, mask = (encoded.latent["samples"], encoded.latent["noise_mask"]) if encoded.latent else (latent, None)
    if silence := stock.silence(latent, wanted=bool(stock.audio_vae) and request.frames > 1):
        latent = comfy.nested_tensor.NestedTensor([latent, *silence])
    noise = comfy.sample.prepare_noise(latent, request.seed)
    if stock.partner and stock.partner.goes_first:
        comfy.model_management.unload_model_and_clones(stock.patcher)
    for patcher, first, last in _stages(stock, steps):
        latent = comfy.sample.sample(
            patcher,
            noise * 0 if first else noise,
            steps,
            request.cfg,
            SAMPLER,
            scheduler,
            encoded.positive,
            encoded.negative,
            latent,
            start_step=first,
            last_step=last,
            noise_mask=mask,
            callback=lambda step, *_, first=first: progress("Sampling", first + step + 1, steps),
            disable_pbar=True,
            seed=request.seed,
        )
        if stock.partner:
            comfy.model_management.unload_model_and_clones(patcher)
    picture, *sound = latent.unbind() if latent.is_nested else [latent]
    heard = sound and stock.audio_vae and request.frames > 1
    return Sampled(encoders.decode(picture, report), encoders.decode_sound(sound[0]) if heard else None)


def _stages(stock: StockModel, steps: int) -> list[tuple[Any, int, int]]:
    """Each MODEL, with its first step and the one after its last."""
    if not (partner := stock.partner):
        return [(stock.patcher, 0, steps)]
    high, low = (partner.patcher, stock.patcher) if partner.goes_first else (stock.patcher, partner.patcher)
    sigmas = comfy.samplers.calculate_sigmas(
        high.get_model_object("model_sampling"), stock.recipe.preview_scheduler, steps
    )
    switch = int((sigmas >= partner.boundary).sum())
    return [stage for stage in ((high, 0, switch), (low, switch, steps)) if stage[1] < stage[2]]
