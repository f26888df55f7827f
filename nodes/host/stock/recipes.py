"""What differs between the host's models, as one table. A model without a row takes the general recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Silence:
    """The sound latent that a model needs even for a silent item."""

    shape: tuple[int, ...]
    """Without its last axis, which is time."""
    per_second: int


@dataclass(frozen=True)
class Recipe:
    title: str
    source: str
    """Of the timesteps."""
    timestep_sampling: str = "shift"
    timestep_shift: float = 1.0
    rank: int = 16
    """Alpha equals it."""
    learning_rate: float = 1e-4
    """ai-toolkit's for every model, where alpha equals the rank too."""
    options: Mapping[str, Any] = field(default_factory=lambda: {"guidance": 1.0})
    """Of the CONDITIONING in training. The host's own guidance, 3.5 or 6, is for sampling."""
    resolution: int = 1024
    size_step: int = 0
    """0 is two latent cells."""
    patch: int = 2
    frames: int = 1
    """Of a training clip. 1 is a model for pictures, and 0 leaves that to the VAE."""
    frame_step: int = 0
    """0 is the VAE's."""
    fps: int = 24
    silence: Silence | None = None
    batches: bool = True
    """Whether one call is known to take rows of different noise levels."""
    preview_steps: int = 20
    preview_cfg: float = 4.0
    preview_scheduler: str = "simple"
    architecture: str = ""
    """For LoRA browsers, as modelspec names it."""


GENERAL_FLOW = Recipe("", "the middle of the other rows", timestep_shift=2.0, resolution=768, frames=0, batches=False)
GENERAL_DIFFUSION = replace(GENERAL_FLOW, timestep_sampling="uniform", timestep_shift=1.0, preview_scheduler="normal")
GENERAL_FRAMES = 33
GENERAL_VIDEO_RESOLUTION = 512

_SD = Recipe("", "sd-scripts", "uniform", size_step=64, preview_cfg=7.0, preview_scheduler="normal")
_FLUX = Recipe("Flux.1", "sd-scripts", "flux_shift", preview_cfg=1.0, architecture="flux-1-dev")
_WAN = Recipe("Wan", "musubi-tuner", "shift", 3.0, 32, resolution=512, frames=33, fps=16, preview_cfg=5.0)
_LTX = Recipe(
    "LTX-Video",
    "within the range of Lightricks' trainer",
    "shift",
    3.0,
    32,
    options={"frame_rate": 25},
    resolution=640,
    size_step=32,
    patch=1,
    frames=49,
    fps=25,
    preview_cfg=3.0,
)
_HUNYUAN = Recipe(
    "HunyuanVideo", "musubi-tuner", "shift", 7.0, 32, resolution=512, size_step=16, frames=33, preview_cfg=1.0
)

RECIPES = {
    "SD15": replace(_SD, title="SD 1.5", resolution=512, architecture="stable-diffusion-v1"),
    "SDXL": replace(_SD, title="SDXL", size_step=32, architecture="stable-diffusion-xl-v1-base"),
    "SD3": Recipe("SD 3.5", "the SD 3 paper", "shift", 3.0, preview_cfg=4.5, preview_scheduler="sgm_uniform"),
    "Flux": _FLUX,
    "FluxSchnell": replace(_FLUX, title="Flux.1 Schnell", preview_steps=4, architecture="flux-1-schnell"),
    "Flux2": Recipe("Flux.2", "musubi-tuner", "flux_shift", rank=32, size_step=16, patch=1),
    "Chroma": Recipe("Chroma", "sd-scripts", "sigmoid", options={"guidance": 0.0}),
    "QwenImage": Recipe("Qwen-Image", "musubi-tuner", "shift", 2.2, preview_cfg=2.5),
    "ZImage": Recipe("Z-Image", "musubi-tuner", "shift", 2.0, 32),
    "Krea2": Recipe("Krea 2", "musubi-tuner", "shift", 2.5, 32),
    "Anima": Recipe("Anima", "sd-scripts", "sigmoid"),
    "WAN21_T2V": replace(_WAN, title="Wan 2.1 or 2.2 14B"),
    "WAN21_I2V": replace(_WAN, title="Wan 2.1 image-to-video"),
    "WAN22_T2V": replace(_WAN, title="Wan 2.2 5B", resolution=704, fps=24),
    "LTXV": _LTX,
    "LTXAV": replace(_LTX, title="LTX-2", batches=False),
    "HunyuanVideo": _HUNYUAN,
    "HunyuanVideo15": replace(_HUNYUAN, title="HunyuanVideo 1.5", timestep_shift=2.0, patch=1, preview_cfg=6.0),
    "MiniMaxH3": replace(
        GENERAL_FLOW,
        title="MiniMax H3",
        resolution=512,
        frames=39,
        frame_step=1,  # Its clips have 17n+5 frames, which the encoder cuts them to.
        silence=Silence((32, 2), 40),
        preview_cfg=1.0,
    ),
    "tiny-stock": Recipe("tiny-stock", "measured", "shift", 3.16, 16, 1e-2, resolution=64, preview_cfg=2.0),
}
"""By the name of the host's class in `comfy.supported_models`. A subclass is another model."""

ATTACHMENT = "framekiln_recipe"
"""A MODEL may name its row in this attachment."""
