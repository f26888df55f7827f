"""A rough picture of a latent while it is sampled."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .job import Bar

_LATENT_FORMATS = {"anima": "Wan21", "hunyuan15": "HunyuanVideo15"}
"""The host's name for each family's latent space."""


def live_preview(model: Any, bar: Bar) -> Callable[[Tensor], None] | None:
    """By the host's linear map to colours. Its other previewers load a network, which no memory estimate counts."""
    if model.family.name not in _LATENT_FORMATS:
        return None
    try:
        import comfy.latent_formats
        from latent_preview import Latent2RGBPreviewer

        space = getattr(comfy.latent_formats, _LATENT_FORMATS[model.family.name])
        previewer = Latent2RGBPreviewer(space.latent_rgb_factors, space.latent_rgb_factors_bias)
    except (ImportError, AttributeError) as error:
        logging.warning("Framekiln cannot show live previews in this version of ComfyUI (%s).", error)
        return None

    def show(latent: Tensor) -> None:
        if latent.shape[1] == space.latent_channels:
            bar.preview(previewer.decode_latent_to_preview(latent))

    return show
