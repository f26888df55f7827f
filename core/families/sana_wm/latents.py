"""Between the VAE's latents and the DiT's."""

from typing import Any

import torch
from torch import Tensor

from ...errors import KilnError
from ...model.convolutions import convolving


def statistics(vae: Any) -> tuple[Tensor, Tensor]:
    """Mean and deviation per channel, in fp32. A NetworkSpec's skeleton has them too."""
    return vae.latents_mean, vae.latents_std / vae.config.scaling_factor


def encode(vae: Any, pixels: Tensor) -> Tensor:
    """The mean of the raw latent's distribution."""
    with convolving(vae.encoder, pixels.device, pixels.dtype):
        return vae.encoder(pixels).chunk(2, dim=1)[0]


def to_model_space(vae: Any, raw: Tensor) -> Tensor:
    mean, deviation = (values.view(-1, 1, 1, 1).to(raw.device) for values in statistics(vae))
    return (raw.float() - mean) / deviation


def to_raw(vae: Any, latent: Tensor) -> Tensor:
    mean, deviation = (values.view(-1, 1, 1, 1).to(latent.device) for values in statistics(vae))
    return latent.float() * deviation + mean


def noise(like: Tensor, frames: int, generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that a seed means the same on every device."""
    return torch.randn(*like.shape[:2], frames, *like.shape[3:], generator=generator)


def finite(latent: Tensor, maker: str) -> Tensor:
    if not latent.isfinite().all():
        raise KilnError(f"The {maker} gave NaN or infinite values: use fp32 or bf16 precision, or download it again.")
    return latent
