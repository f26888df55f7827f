"""Previews by the nodes that a workflow would use: Load LoRA, KSampler and VAE Decode."""

from typing import Any

import comfy.nested_tensor
import comfy.sample
import torch
from torch import Tensor

from ....core.progress import Progress
from ....core.settings.request import Request
from .encoders import StockEncoders
from .model import StockModel

SAMPLER = "euler"


@torch.inference_mode()
def sample(stock: StockModel, encoders: StockEncoders, request: Request, prompts: Any, progress: Progress) -> Tensor:
    """`prompts` holds the positive and the negative CONDITIONING."""
    assert request.frames and request.height and request.width
    latent = stock.host_latent(torch.zeros(1, *stock.latent_shape(request.frames, request.height, request.width)))
    if silence := stock.silence(latent):
        latent = comfy.nested_tensor.NestedTensor([latent, *silence])
    samples = comfy.sample.sample(
        stock.patcher,
        comfy.sample.prepare_noise(latent, request.seed),
        request.steps,
        request.cfg,
        SAMPLER,
        stock.recipe.preview_scheduler,
        *prompts,
        latent,
        callback=lambda step, denoised, noisy, steps: progress("Sampling", step + 1, steps),
        disable_pbar=True,
        seed=request.seed,
    )
    return encoders.decode(samples.unbind()[0] if samples.is_nested else samples)
