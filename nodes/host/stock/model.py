"""The user's MODEL, CLIP and VAE as one value, and what follows from them without loading a weight."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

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
from .loras import record_lora
from .objective import prediction
from .pictures import reads_prompt
from .recipes import Recipe

_EXPERT_IN_NAME = re.compile(r"(high|low).?noise", re.I)


class Partner(NamedTuple):
    """The expert that takes the other steps of a preview."""

    patcher: Any
    boundary: float
    goes_first: bool


@dataclass(frozen=True, eq=False)
class StockModel:
    patcher: Any
    clip: Any
    vae: Any
    clip_vision: Any = None
    audio_vae: Any = None
    low_noise: Any = None
    """A second expert's MODEL. `patcher` is then the high-noise one."""
    boundary: int = 0
    """Between the two, of 1000. 0 is the recipe's."""
    training_adapter: Path | None = None
    partner: Partner | None = None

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
        kind = self.patcher.get_attachment(recipes.ATTACHMENT) or self.host_class
        file = next((file.name for file in files_of(self.patcher)), "")
        return recipes.recipe_for(kind, file, self.patcher.model.model_config.unet_config, self.prediction == "flow")

    @property
    def task(self) -> str:
        """Unless the user chooses one."""
        return "image-to-video" if self.recipe.needs_start else "text"

    @property
    def expert_in_name(self) -> str:
        """ "high" or "low", if the file's name says that it is one of two experts."""
        return match[1].lower() if (match := _EXPERT_IN_NAME.search(self.name)) else ""

    @cached_property
    def media(self) -> MediaSpec:
        self.check()
        recipe = self.recipe
        frame_step = recipe.frame_step or self.vae.temporal_compression_decode() or 1
        if not recipe.frames and self._latent_format.latent_dimensions == 3 and frame_step > 1:
            recipe = replace(recipe, frames=recipes.GENERAL_FRAMES, resolution=recipes.GENERAL_VIDEO_RESOLUTION)
        size_step = recipe.size_step or max(16, 2 * self.cell)
        frames = recipe.frames or 1
        chains = {"start": recipe.start, "references": recipe.edit}
        return MediaSpec(
            recipe.resolution,
            frames,
            frames > 1,
            size_step,
            frame_step,
            recipe.fps,
            recipe.patch,
            references=recipe.references,
            seen_by_text=tuple(name for name, nodes in chains.items() if reads_prompt(nodes)),
            sound_rate=self.audio_vae.audio_sample_rate if self.audio_vae else 0,
            frame_offset=recipe.frame_offset,
        )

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

    def sound_shape(self, seconds: float) -> list[int]:
        track = self.recipe.track
        assert track
        return [size or max(1, round(seconds * track.per_second)) for size in track.shape]

    def silence(self, latent: Tensor, wanted: bool = False) -> list[Tensor]:
        """An empty sound latent beside this latent of one row, if that is wanted or the model needs one."""
        track = self.recipe.track
        if not (track and (wanted or track.required)):
            return []
        return [latent.new_zeros(1, *self.sound_shape(self.clip_length(latent.shape[2]) / self.recipe.fps))]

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
        self._check_audio_vae()
        self._check_experts()

    def _check_audio_vae(self) -> None:
        if not self.audio_vae:
            return
        if not (track := self.recipe.track):
            raise KilnError(f"Framekiln knows of no sound that {self.name} makes: disconnect audio_vae.")
        if self.audio_vae.latent_channels != track.shape[0] or self.audio_vae.output_channels != 2:
            raise KilnError(f"audio_vae is not the audio VAE of {self.title}: connect the one that goes with it.")

    def _check_experts(self) -> None:
        if not self.low_noise:
            return
        low = replace(self, patcher=self.low_noise, low_noise=None)
        if not (self.boundary or self.recipe.boundary):
            raise KilnError(
                f"{self.title} is not known to have two experts: set expert_boundary, or connect one model."
            )
        if low.host_class != self.host_class or low.recipe.start != self.recipe.start:
            raise KilnError(
                f"{self.name} and {low.name} are not experts of one model: connect the two that go together."
            )
        if self.low_noise.model is self.patcher.model or self.expert_in_name == "low" or low.expert_in_name == "high":
            raise KilnError(
                f"model is {self.name} and low_noise_model is {low.name}: "
                "connect the high-noise expert to the first, and the low-noise expert to the second."
            )

    def with_lora(self, lora: Path | dict[str, Tensor], strength: float = 1.0) -> "StockModel":
        """As the stock loader applies it."""
        return replace(self, patcher=_with_lora(self.patcher, lora, strength))

    def with_loras(self, loras: Sequence[Path | dict[str, Tensor]], strength: float = 1.0) -> "StockModel":
        """One for each expert."""
        low = self.low_noise and _with_lora(self.low_noise, loras[1], strength)
        return replace(self.with_lora(loras[0], strength), low_noise=low)

    @property
    def _latent_format(self) -> Any:
        return self.patcher.get_model_object("latent_format")

    @property
    def _picture_channels(self) -> int:
        """A format for picture and sound together states the wider of the two, and its base class the picture's."""
        form = self._latent_format
        joint = self.recipe.track and self.recipe.track.required
        return (form.__class__.__base__ if joint else form).latent_channels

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


def _with_lora(patcher: Any, lora: Path | dict[str, Tensor], strength: float) -> Any:
    tensors = comfy.utils.load_torch_file(str(lora)) if isinstance(lora, Path) else lora
    patched = comfy.sd.load_lora_for_models(patcher, None, tensors, strength, 0)[0]
    if file := lora if isinstance(lora, Path) else getattr(lora, "path", None):
        record_lora(patcher, patched, file, strength)
    return patched
