"""The user's MODEL, CLIP and VAE as one value, and what follows from them without loading a weight."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ....core.cache.encoders import Shape
from ....core.errors import KilnError
from ....core.settings.dataset import MediaSpec
from . import recipes
from .formats import require_known_formats
from .identity import files_of
from .objective import prediction
from .recipes import Recipe

_FEW_STEPS = re.compile(r"turbo|distill|lightning|schnell|klein(?!.*base)", re.I)
"""In a file's name. The host gives such a model the class of the one that it was distilled from."""


@dataclass(frozen=True, eq=False)
class StockModel:
    patcher: Any
    clip: Any
    vae: Any

    @property
    def net(self) -> torch.nn.Module:
        return self.patcher.model.diffusion_model

    @property
    def host_class(self) -> str:
        return type(self.patcher.model.model_config).__name__

    @property
    def title(self) -> str:
        return self.recipe.title or self.host_class

    @property
    def name(self) -> str:
        """Its file's, if the loader says."""
        files = files_of(self.patcher)
        return self.patcher.get_attachment(recipes.ATTACHMENT) or (files[0].name if files else self.title)

    @property
    def dtype(self) -> torch.dtype:
        """That it computes in."""
        return self.patcher.get_model_object("manual_cast_dtype") or self.patcher.model.get_dtype()

    @property
    def prediction(self) -> str | None:
        return prediction(self.patcher.get_model_object("model_sampling"))

    @property
    def has_recipe(self) -> bool:
        return bool(self.recipe.title)

    @cached_property
    def recipe(self) -> Recipe:
        general = recipes.GENERAL_FLOW if self.prediction == "flow" else recipes.GENERAL_DIFFUSION
        recipe = recipes.RECIPES.get(self.patcher.get_attachment(recipes.ATTACHMENT) or self.host_class, general)
        if any(_FEW_STEPS.search(file.name) for file in files_of(self.patcher)):
            recipe = replace(recipe, preview_steps=min(recipe.preview_steps, 8), preview_cfg=1.0)
        return recipe

    @cached_property
    def media(self) -> MediaSpec:
        self.check()
        recipe = self.recipe
        frame_step = recipe.frame_step or self.vae.temporal_compression_decode() or 1
        if not recipe.frames and self._latent_format.latent_dimensions == 3 and frame_step > 1:
            recipe = replace(recipe, frames=recipes.GENERAL_FRAMES, resolution=recipes.GENERAL_VIDEO_RESOLUTION)
        size_step = recipe.size_step or max(16, 2 * self.cell)
        frames = recipe.frames or 1
        return MediaSpec(recipe.resolution, frames, frames > 1, size_step, frame_step, recipe.fps, recipe.patch)

    @property
    def cell(self) -> int:
        """The side of a latent cell, in pixels."""
        return int(self.vae.spacial_compression_encode())

    def latent_shape(self, frames: int, height: int, width: int) -> Shape:
        ratio = self.vae.downscale_ratio
        length = ratio[0](frames) if isinstance(ratio, tuple) else 1
        return self.vae.latent_channels, length, height // self.cell, width // self.cell

    def clip_length(self, latent_frames: int) -> int:
        ratio = self.vae.upscale_ratio
        return ratio[0](latent_frames) if isinstance(ratio, tuple) else 1

    def host_latent(self, latents: Tensor) -> Tensor:
        """From [rows, channels, frames, height, width]. Models for pictures mostly have no axis for time."""
        return latents if self._latent_format.latent_dimensions == 3 else latents.squeeze(2)

    def silence(self, latent: Tensor) -> list[Tensor]:
        """The further streams that the model needs beside this latent of one row."""
        if (silence := self.recipe.silence) is None:
            return []
        length = round(self.clip_length(latent.shape[2]) / self.recipe.fps * silence.per_second)
        return [latent.new_zeros(1, *silence.shape, max(1, length))]

    def check(self) -> None:
        """Refuses what cannot be trained, by name."""
        if not hasattr(self.patcher.model, "diffusion_model"):
            raise KilnError(f"A {type(self.patcher.model).__name__} is no diffusion model: connect one that is.")
        if reason := self._untrainable():
            raise KilnError(f"{self.name} {reason}, and cannot be trained: choose a model for pictures or video.")
        require_known_formats(self.net, self.name)
        if self.patcher.forced_hooks or self.patcher.hook_patches:
            raise KilnError(f"{self.name} has hooks, which only the sampler applies: load that LoRA with Load LoRA.")
        if self.vae is None or self.vae.first_stage_model is None:
            raise KilnError(f"The VAE is empty, as the checkpoint of {self.name} has none: load one with Load VAE.")
        if self.clip is None:
            raise KilnError(f"The CLIP is empty, as the checkpoint of {self.name} has none: load one with Load CLIP.")
        channels = self._picture_channels
        if self.vae.latent_channels != channels:
            raise KilnError(
                f"The VAE makes latents of {self.vae.latent_channels} channels, but {self.name} takes {channels}: "
                f"connect the VAE that goes with {self.title}."
            )

    def with_lora(self, lora: Path | dict[str, Tensor], strength: float = 1.0) -> "StockModel":
        """As the stock loader applies it."""
        tensors = comfy.utils.load_torch_file(str(lora)) if isinstance(lora, Path) else lora
        return replace(self, patcher=comfy.sd.load_lora_for_models(self.patcher, None, tensors, strength, 0)[0])

    @property
    def _latent_format(self) -> Any:
        return self.patcher.get_model_object("latent_format")

    @property
    def _picture_channels(self) -> int:
        """A format for picture and sound together states the wider of the two, and its base class the picture's."""
        form = self._latent_format
        return (form.__class__.__base__ if self.recipe.silence else form).latent_channels

    def _untrainable(self) -> str | None:
        config = self.patcher.model.model_config.unet_config
        if "audio_model" in config:
            return "makes only sound"
        if self._latent_format.latent_dimensions == 1 or "splat" in str(config.get("image_model")):
            return "makes 3D shapes"
        if type(self._latent_format) is comfy.latent_formats.LatentFormat:
            return "analyses pictures and makes none"
        if self.prediction is None:
            return "is not trained by removing noise"
        return None
