"""What differs between the host's models, as one table. A model without a row takes the general recipe.

scripts/build_recipes.py makes docs/recipes.md of it, and so it imports nothing of the host's.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class HostNode:
    """One of ComfyUI's nodes, with the inputs that no item supplies."""

    module: str
    """In comfy_extras."""
    name: str
    inputs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Track:
    """A model's sound latent."""

    shape: tuple[int | None, ...]
    """None is the axis of time."""
    per_second: int
    required: bool = False
    """Whether the model needs one even for a silent item."""


@dataclass(frozen=True)
class Recipe:
    host_class: str
    """In `comfy.supported_models`. A subclass is another model."""
    title: str
    source: str
    """Of the timesteps."""
    timestep_sampling: str = "shift"
    timestep_shift: float = 1.0
    file: str = ""
    """A pattern for the file's name, where the host gives several models one class."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """What the host must have detected, likewise."""

    learning_rate: float = 1e-4
    rank: int = 32
    alpha: float = 32
    rate_source: str = "ai-toolkit"
    layers: str = ""
    """A pattern for those that are trained by default. Modulation never is."""
    options: Mapping[str, Any] = field(default_factory=lambda: {"guidance": 1.0})
    """Of the CONDITIONING in training. The host's own guidance, 3.5 or 6, is for sampling."""
    batches: bool = True
    """Whether one call is known to take rows of different noise levels."""
    architecture: str = ""
    """For LoRA browsers, as modelspec names it."""

    resolution: int = 1024
    size_step: int = 0
    """0 is two latent cells."""
    patch: int = 2
    frames: int = 1
    """Of a training clip. 1 is a model for pictures, and 0 leaves that to the VAE."""
    frame_step: int = 0
    """0 is the VAE's."""
    frame_offset: int = 1
    fps: int = 24

    edit: tuple[HostNode, ...] = ()
    """What gives it references."""
    references: int = 0
    start: tuple[HostNode, ...] = ()
    """What gives it a start frame."""
    needs_start: bool = False
    vision_crop: str = ""
    """Of CLIP Vision Encode, if the start frame goes through it."""
    track: Track | None = None
    boundary: int = 0
    """The timestep, of 1000, from which a high-noise expert works."""
    distilled: str = ""
    """For a model of few steps: how to train it without undoing that."""

    preview_steps: int = 20
    preview_cfg: float = 4.0
    preview_scheduler: str = "simple"
    tested: bool = True
    """Whether its class is among those whose gradients the tests check."""


_REFERENCE_LATENT = HostNode("nodes_edit_model", "ReferenceLatent")
_QWEN_EDIT = HostNode("nodes_qwen", "TextEncodeQwenImageEditPlus")
_AT_TIME_ZERO = HostNode(
    "nodes_flux", "FluxKontextMultiReferenceLatentMethod", {"reference_latents_method": "index_timestep_zero"}
)
_WAN_START = (HostNode("nodes_wan", "WanImageToVideo"),)
_HUNYUAN_TEXT = HostNode("nodes_hunyuan", "TextEncodeHunyuanVideo_ImageToVideo", {"image_interleave": 2})


def _hunyuan_start(guidance: str) -> tuple[HostNode, ...]:
    return _HUNYUAN_TEXT, HostNode("nodes_hunyuan", "HunyuanImageToVideo", {"guidance_type": guidance})


_ON_THE_BASE = "train on its base model, whose LoRAs work on it too, or choose a training_adapter made for it"


def _few_steps(recipe: Recipe, remedy: str = _ON_THE_BASE, steps: int = 8, **changes: Any) -> Recipe:
    return replace(recipe, distilled=remedy, preview_steps=steps, preview_cfg=1.0, **changes)


GENERAL_FLOW = Recipe("", "", "the middle of the other rows", "shift", 2.0, resolution=768, frames=0, batches=False)
GENERAL_DIFFUSION = replace(GENERAL_FLOW, timestep_sampling="uniform", timestep_shift=1.0, preview_scheduler="normal")
GENERAL_FRAMES = 33
GENERAL_VIDEO_RESOLUTION = 512

_SD = Recipe("", "", "sd-scripts", "uniform", options={}, size_step=64, preview_cfg=8.0, preview_scheduler="normal")
_FLUX = Recipe(
    "Flux",
    "Flux.1 and Kontext",
    "sd-scripts",
    "flux_shift",
    architecture="flux-1-dev",
    edit=(_REFERENCE_LATENT,),
    references=4,
    preview_cfg=1.0,
)
_FLUX2 = Recipe(
    "Flux2", "", "musubi-tuner", "flux_shift", size_step=16, patch=1, edit=(_REFERENCE_LATENT,), references=10
)
_QWEN = Recipe(
    "QwenImage",
    "Qwen-Image and Edit 2509",
    "musubi-tuner",
    "shift",
    2.2,
    options={},
    edit=(_QWEN_EDIT,),
    references=3,
)
_Z_IMAGE = Recipe("ZImage", "Z-Image", "musubi-tuner", "shift", 2.0, options={})
_KREA = Recipe(
    "Krea2", "Krea 2", "musubi-tuner", "shift", 2.5, options={}, edit=(_QWEN_EDIT, _AT_TIME_ZERO), references=3
)
_WAN = Recipe("", "", "musubi-tuner", "shift", 3.0, options={}, resolution=512, frames=33, fps=16, preview_cfg=5.0)
_LTX = Recipe(
    "LTXV",
    "LTX-Video",
    "Lightricks' trainer, at this size",
    "shift",
    4.9,
    rate_source="Lightricks' trainer",
    layers="attn",
    options={"frame_rate": 25},
    resolution=640,
    size_step=32,
    patch=1,
    frames=49,
    fps=25,
    start=(HostNode("nodes_lt", "LTXVImgToVideo", {"strength": 1.0}),),
    preview_cfg=3.0,
)
_HUNYUAN = Recipe(
    "HunyuanVideo",
    "HunyuanVideo",
    "musubi-tuner",
    "shift",
    7.0,
    resolution=512,
    size_step=16,
    frames=33,
    preview_cfg=1.0,
)
_HUNYUAN_I2V = replace(_HUNYUAN, needs_start=True, vision_crop="none")
_HUNYUAN15 = replace(
    _HUNYUAN,
    host_class="HunyuanVideo15",
    title="HunyuanVideo 1.5",
    timestep_shift=2.0,
    options={},
    patch=1,
    start=(HostNode("nodes_hunyuan", "HunyuanVideo15ImageToVideo"),),
    vision_crop="center",
    preview_cfg=6.0,
)

RECIPES = (
    replace(_SD, host_class="SD15", title="SD 1.5", resolution=512, architecture="stable-diffusion-v1"),
    replace(_SD, host_class="SDXL", title="SDXL", size_step=32, architecture="stable-diffusion-xl-v1-base"),
    Recipe("SD3", "SD 3.5", "the SD 3 paper", "shift", 3.0, options={}, preview_scheduler="sgm_uniform"),
    _FLUX,
    _few_steps(
        _FLUX, steps=4, host_class="FluxSchnell", title="Flux.1 Schnell", architecture="flux-1-schnell", tested=False
    ),
    _few_steps(
        _FLUX2,
        "train on Klein base, whose LoRAs work on it too",
        4,
        title="Flux.2 Klein, distilled",
        file="^(?!.*base).*klein",
    ),
    replace(_FLUX2, title="Flux.2 dev", config={"guidance_embed": True}, preview_cfg=1.0),
    replace(_FLUX2, title="Flux.2 Klein base", preview_cfg=5.0),
    Recipe("Chroma", "Chroma", "sd-scripts", "sigmoid", options={"guidance": 0.0}, preview_cfg=3.5),
    replace(_QWEN, title="Qwen-Image-Edit 2511", file="edit.*2511", edit=(_QWEN_EDIT, _AT_TIME_ZERO)),
    replace(
        _QWEN,
        title="Qwen-Image-Edit",
        file=r"edit(?!.*2\d\d\d)",
        edit=(HostNode("nodes_qwen", "TextEncodeQwenImageEdit"),),
        references=1,
        preview_cfg=2.5,
    ),
    _QWEN,
    _few_steps(
        _Z_IMAGE,
        "choose ostris/zimage_turbo_training_adapter as training_adapter",
        title="Z-Image Turbo",
        file="(?<!de.)turbo",
    ),
    _Z_IMAGE,
    _few_steps(
        _KREA,
        "choose ostris/krea2_turbo_training_adapter as training_adapter, or train on Krea 2 Raw",
        title="Krea 2 Turbo",
        file="turbo",
    ),
    _KREA,
    Recipe("Anima", "Anima", "sd-scripts", "sigmoid", options={}),
    replace(
        _WAN,
        host_class="WAN21_T2V",
        title="Wan 2.2 14B image-to-video",
        config={"in_dim": 36},
        start=_WAN_START,
        needs_start=True,
        boundary=900,
        preview_cfg=3.5,
    ),
    replace(_WAN, host_class="WAN21_T2V", title="Wan 2.1 and 2.2 14B", boundary=875),
    replace(
        _WAN,
        host_class="WAN21_I2V",
        title="Wan 2.1 image-to-video",
        start=_WAN_START,
        needs_start=True,
        vision_crop="none",
    ),
    replace(
        _WAN,
        host_class="WAN22_T2V",
        title="Wan 2.2 5B",
        resolution=704,
        fps=24,
        start=(HostNode("nodes_wan", "Wan22ImageToVideoLatent"),),
    ),
    _LTX,
    replace(_LTX, host_class="LTXAV", title="LTX-2", batches=False, track=Track((8, None, 16), 25), preview_cfg=4.0),
    replace(
        _HUNYUAN_I2V,
        title="HunyuanVideo image-to-video v2",
        file="image.to.video|i2v",
        start=_hunyuan_start("v2 (replace)"),
    ),
    _HUNYUAN,
    replace(
        _HUNYUAN_I2V,
        host_class="HunyuanVideoI2V",
        title="HunyuanVideo image-to-video v1",
        start=_hunyuan_start("v1 (concat)"),
        tested=False,
    ),
    replace(_HUNYUAN15, title="HunyuanVideo 1.5 image-to-video", file="i2v", needs_start=True),
    _HUNYUAN15,
    Recipe(
        "MiniMaxH3",
        "MiniMax H3",
        "musubi-tuner",
        "sigma",
        12.0,
        rank=16,
        alpha=16,
        rate_source="musubi-tuner",
        options={},
        batches=False,
        resolution=512,
        size_step=32,
        frames=39,
        frame_step=17,
        frame_offset=5,
        start=(HostNode("nodes_minimax_h3", "MiniMaxH3ImageToVideo"),),
        track=Track((32, 2, None), 40, required=True),
        preview_cfg=1.0,
    ),
    replace(
        _FLUX,
        host_class="tiny-stock",
        title="tiny-stock",
        source="measured",
        timestep_sampling="shift",
        timestep_shift=3.16,
        learning_rate=1e-2,
        rank=16,
        alpha=16,
        rate_source="measured",
        resolution=64,
        preview_cfg=2.0,
    ),
)
"""The first row that fits counts."""

ATTACHMENT = "framekiln_recipe"
"""A MODEL may name its class in this attachment."""

_DISTILLED_FILE = re.compile(r"(?<!de.)(?<!de)(?<!cfg.)(turbo|distill|lightning|schnell)", re.I)


def recipe_for(host_class: str, file: str, config: Mapping[str, Any], flow: bool) -> Recipe:
    fitting = (
        row
        for row in RECIPES
        if row.host_class == host_class
        and re.search(row.file, file, re.I)
        and all(config.get(name) == value for name, value in row.config.items())
    )
    recipe = next(fitting, GENERAL_FLOW if flow else GENERAL_DIFFUSION)
    return _few_steps(recipe) if _DISTILLED_FILE.search(file) and not recipe.distilled else recipe
