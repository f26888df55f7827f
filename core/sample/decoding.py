"""From finished latents to pixels."""

from functools import partial

import torch
from torch import Tensor

from ..errors import KilnError
from ..model import vae
from ..model.model import Model
from ..model.vae_fit import fitted_for_decoding
from ..progress import Progress, silent
from ..report import Report
from ..settings.model import VaeOptions


def decode_all(
    model: Model, latent: Tensor, options: VaeOptions, device: torch.device, report: Report, progress: Progress = silent
) -> Tensor:
    """A model-space latent to [batch, frames, height, width, 3] in 0..1."""
    model, options = fitted_for_decoding(model, options, vae.pixel_shape(model, latent), device, report)
    with model.use(["vae"], device, progress, precision=options.precision, report=report) as loaded:
        clips = []
        for done, row in enumerate(latent.split(1)):
            progress("Decoding", done, len(latent))
            tick = partial(progress, "Decoding", done, len(latent))
            clips.append(vae.decode(model, loaded, row, options, tick, report))
    pixels = torch.stack(clips)
    if not pixels.isfinite().all():
        raise KilnError("The VAE gave NaN or infinite values, so no picture was made: set the VAE's precision to fp32.")
    return pixels


def from_raw(model: Model, raw: Tensor, source: str) -> Tensor:
    """The model-space form of a latent from elsewhere, which `source` names."""
    family = model.family
    channels = family.latent_shape(model.spec("vae"), 1, 1024, 1024)[0]
    shaped = raw.unsqueeze(2) if raw.ndim == 4 else raw
    if shaped.ndim != 5 or not raw.numel() or shaped.shape[1] != channels or (shaped.shape[2] > 1 and not family.video):
        raise KilnError(
            f"{source} has the shape {list(raw.shape)}, but {family.title} decodes "
            f"{'clips' if family.video else 'pictures'} of {channels} channels: choose the model that made it."
        )
    latent = model.to_model_space(shaped.cpu())
    if not latent.isfinite().all():
        raise KilnError(f"{source} holds NaN or infinite values: sample it again.")
    return latent
