"""SANA-WM behind the family interface. It is opened and staged like the others, but has a sampler of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import torch
from torch import Tensor

from ...errors import KilnError
from ...model.base import Family, Footprint, Loaded, Tensors
from ...model.tokenizers import TokenizerFolder
from ...model.vae_memory import VaeWork
from ...progress import Progress
from ...settings.model import Defaults, VaeOptions
from ...settings.sana_wm import CELL, FPS, STRIDE, WorldSettings, latent_frames
from ...weights.spec import NetworkSpec
from . import latents
from .decoding import decode_whole
from .footprint import decoder_at_work, decoder_state, dit_footprint
from .parts import folders
from .parts.dit import DIFFUSERS_CLASS
from .parts.roles import PARTS, REFINER_ROLES, REFINER_TEXT_ROLES, check_fit
from .prompt import encode_prompt


class SanaWm(Family):
    name = "sana_wm"
    title = "SANA-WM"
    diffusers_class = DIFFUSERS_CLASS
    parts = PARTS
    denoiser_roles = ("dit",)
    text_roles = ("text_encoder", *REFINER_TEXT_ROLES)
    start_roles = ("vae",)
    optional_roles = REFINER_ROLES
    video = True
    lora_layers = ""
    lora_metadata = MappingProxyType({})

    def open_folder(self, folder: Path, conversions: Path | None, progress: Progress) -> dict[str, NetworkSpec] | None:
        if not folders.is_model_folder(folder):
            return None
        return folders.open_folder(folder, conversions and folders.converted(folder, conversions, progress))

    def find_tokenizers(
        self, specs: Mapping[str, NetworkSpec], parents: tuple[Path, ...]
    ) -> dict[str, TokenizerFolder]:
        """The refiner's is left out if it is missing, which only matters to a run that refines."""
        found = folders.find_tokenizers(specs, parents)
        return {name: folder for name, folder in found.items() if name == "tokenizer" or _exists(folder)}

    def defaults(self, dit: NetworkSpec, folder: Path | None) -> Defaults:
        """The camera path sets a video's length, and nothing reads the training settings."""
        usual = WorldSettings()
        return Defaults(
            resolution=usual.height,
            width=usual.width,
            height=usual.height,
            frames=usual.period + 1,
            steps=usual.steps,
            cfg=usual.cfg,
            shift=usual.shift,
            rank=0,
            learning_rate=0.0,
            timestep_shift=usual.shift,
            fps=FPS,
        )

    def encode_text(self, loaded: Loaded, text: str, *, weighted: bool = False) -> Tensors:
        return {"states": encode_prompt(loaded, text)}

    def encode_pixels(self, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensor:
        return latents.encode(loaded.nets["vae"], pixels)

    def decode_pixels(self, loaded: Loaded, raw: Tensor, options: VaeOptions) -> Tensor:
        return decode_whole(loaded.nets["vae"], raw)

    def vae_values(self, vae: NetworkSpec, work: VaeWork) -> int:
        """Of decoding. All that is ever encoded is one picture."""
        cells = work.area // CELL**2
        if not vae.settings.decoder_causal:
            return decoder_at_work(vae, cells, work.frames, 1)
        return decoder_state(vae, cells, 1) + decoder_at_work(vae, cells, STRIDE, 1)

    def latent_statistics(self, vae: NetworkSpec) -> tuple[Tensor, Tensor]:
        return latents.statistics(vae.skeleton)

    def latent_shape(self, vae: NetworkSpec, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return vae.settings.latent_channels, latent_frames(frames), height // CELL, width // CELL

    def footprint(
        self, dit: NetworkSpec, latent: Sequence[int], start_image: bool, device: torch.device, dtype: torch.dtype
    ) -> Footprint:
        return dit_footprint(dit, latent, dtype)

    def check_fit(self, specs: Mapping[str, NetworkSpec]) -> None:
        check_fit({role: spec for role, spec in specs.items() if role not in self.optional_roles})

    def require_prompt_sampling(self) -> None:
        raise KilnError(
            f"{self.title} needs a start picture and a camera path: use World Sampler or `framekiln world`, "
            "whose first run with a step cache also calibrates it."
        )


def _exists(folder: TokenizerFolder) -> bool:
    try:
        return folder.path.is_dir()
    except KilnError:
        return False
