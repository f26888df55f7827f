"""A model's own training objective, from the host's description of how it is sampled."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import comfy.model_sampling
import comfy.utils
import torch
from torch import Tensor

from ....core.cache.encoders import Tensors
from ....core.devices import uploaded
from ....core.patching import patched
from . import conditioning
from .conditioning import Conds

SOUND = "sound"
DENOISE_MASK = "denoise_mask"
"""Beside "latent" in an entry. Where the mask is 0 the latent is given to the model, as a first frame is."""
GIVEN_LATENT = "given_latent"
"""The first latent frames as the host encodes a start frame, where that differs from a whole clip's encoding."""

_EDGE = 1e-3
"""Noise levels are kept this far from 0 and 1."""
_PREDICTIONS = {
    "IMG_TO_IMG": None,
    "IMG_TO_IMG_FLOW": None,
    "CONST": "flow",
    "COSMOS_RFLOW": "flow, by EDM's noise levels",
    "EDM": "EDM",
    "V_PREDICTION": "v",
    "V_PREDICTION_DDPM": "v",
    "X0": "x0",
    "EPS": "eps",
}
"""By the host's class. None turns one picture into another, with no noise to learn from."""


def prediction(sampling: Any) -> str | None:
    """What the model predicts, or None if it cannot be trained."""
    kinds = (kind.__name__ for kind in type(sampling).__mro__)
    return next((_PREDICTIONS[kind] for kind in kinds if kind in _PREDICTIONS), None)


def sigmas(sampling: Any, levels: Tensor) -> Tensor:
    """A flow's level is its sigma, as the trainer has shifted it already."""
    levels = levels.clamp(_EDGE, 1 - _EDGE)
    if isinstance(sampling, comfy.model_sampling.CONST):
        return levels
    if isinstance(sampling, comfy.model_sampling.ModelSamplingDiscrete):  # It rounds a sigma to one of these.
        return sampling.sigmas.to(levels.device)[(levels * len(sampling.sigmas)).long()]
    return levels.new_tensor([sampling.percent_to_sigma(1 - level) for level in levels.tolist()])


@dataclass(frozen=True)
class Row:
    """One item in the host's form, with a batch axis. Picture and sound are packed flat."""

    clean: Tensor
    noisy: Tensor
    sigma: Tensor
    mask: Tensor | None
    shapes: list[torch.Size]
    conds: Conds

    def batches_with(self, other: "Row") -> bool:
        """Models with sound take one noise level for a whole batch."""
        alike = len(self.shapes) == len(other.shapes) == 1 and (self.mask is None) == (other.mask is None)
        return alike and conditioning.can_batch(self.conds, other.conds)


@torch.no_grad()
def noised_row(
    model: Any,
    streams: Sequence[Tensor],
    noises: Sequence[Tensor],
    sigma: Tensor,
    entry: Tensors,
    options: Mapping[str, Any],
) -> Row:
    """`streams` are the picture's latent and perhaps the sound's, as the VAEs gave them."""
    sampling, device = model.model_sampling, streams[0].device
    streams, entry = [uploaded(stream, device) for stream in streams], conditioning.on_device(entry, device)
    shapes = [stream.shape for stream in streams]
    noise = _packed(noises)
    mask = None
    if DENOISE_MASK in entry:
        mask = _packed([_like(entry[DENOISE_MASK].float(), streams[0]), *map(torch.ones_like, streams[1:])]).clone()
    if GIVEN_LATENT in entry:
        first = entry[GIVEN_LATENT][None].float()
        streams = [torch.cat([first, streams[0][:, :, first.shape[2] :]], dim=2), *streams[1:]]
    with patched(model, latent_shapes=shapes), _tables_on(device, model.latent_format, vars(model.latent_format)):
        clean = model.process_latent_in(_packed(streams))
        given = torch.zeros_like(clean) if mask is None else clean * (mask < 1)
        conds = conditioning.model_conds(model, conditioning.from_entry(entry, options), given, mask, shapes)
    noisy = sampling.noise_scaling(sigma, noise, clean)
    if mask is not None:
        noisy = torch.lerp(
            model.scale_latent_inpaint(x=noisy, sigma=sigma, noise=noise, latent_image=clean), noisy, mask
        )
    if isinstance(sampling, comfy.model_sampling.V_PREDICTION_DDPM):
        # This class leaves the scaling to the sampler, and its clean estimate holds only for unit variance.
        noisy = noisy / (1 + sigma.square()).sqrt()
    return Row(clean, noisy, sigma, mask, shapes, conds)


def denoiser(model: Any, rows: Sequence[Row], options: Mapping[str, Any]) -> Callable[[], Tensor]:
    """Each call starts from fresh copies, as the model may overwrite what it is given."""

    def denoised() -> Tensor:
        sigma = torch.cat([row.sigma for row in rows])
        keywords = conditioning.keywords([row.conds for row in rows])
        keywords["transformer_options"] = {**options, "sigmas": sigma, "cond_or_uncond": [0]}
        tables = _tables_on(sigma.device, model.model_sampling, dict(model.model_sampling.named_buffers()))
        with patched(model, latent_shapes=rows[0].shapes), tables:
            return model.apply_model(torch.cat([row.noisy for row in rows]), sigma, **keywords)

    return denoised


def stream_errors(model: Any, row: Row, denoised: Tensor) -> list[Tensor]:
    """The clean estimate is linear in the prediction, so its error over that slope is the prediction's own."""
    slope = model.model_sampling.calculate_denoised(row.sigma, torch.ones_like(row.sigma), torch.zeros_like(row.sigma))
    error = (denoised - row.clean) / slope
    picture, *sounds = comfy.utils.unpack_latents(error if row.mask is None else error * row.mask, row.shapes)
    # Sound with a shift of its own is carried on the picture's schedule, which magnifies its error by up to `scale`.
    scale = getattr(model.model_sampling, "audio_scale", 1.0)
    return [picture, *(sound * (1 + row.sigma * (1 / scale - 1)) for sound in sounds)]


def _tables_on(device: torch.device, owner: Any, attributes: Mapping[str, Any]) -> AbstractContextManager[None]:
    """For the while. The host copies to or from a table in RAM at each use, and waits for that."""
    return patched(owner, **{name: uploaded(x, device) for name, x in attributes.items() if isinstance(x, Tensor)})


def _packed(streams: Sequence[Tensor]) -> Tensor:
    return comfy.utils.pack_latents(streams)[0] if len(streams) > 1 else streams[0]


def _like(mask: Tensor, latent: Tensor) -> Tensor:
    """From [channels, frames, height, width], of which any may be 1."""
    return (mask if latent.ndim == 5 else mask[:, 0])[None].expand_as(latent)
