"""`Encoders` over the user's CLIP and VAE. The host loads and offloads them as it does in any workflow."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ....core.cache.encoders import Encode, Shape, Tensors
from ....core.errors import KilnError
from ....core.paths import Roots
from ....core.progress import Progress
from ....core.report import Report
from ....core.settings.dataset import MediaSpec
from ....core.settings.model import VaeOptions
from . import conditioning
from .identity import identity
from .model import StockModel

_TILE_OVERLAP = 4
"""Tiles overlap by a side over this."""


@dataclass(frozen=True)
class StockEncoders:
    stock: StockModel
    options: VaeOptions = field(default_factory=VaeOptions)

    @property
    def title(self) -> str:
        return self.stock.title

    @property
    def media(self) -> MediaSpec:
        return self.stock.media

    @property
    def tile(self) -> int:
        return self.options.tile or 0

    def check(self, kinds: Collection[str]) -> None:
        self.stock.check()
        clip = self.stock.clip
        if clip.apply_hooks_to_conds or clip.patcher.forced_hooks:
            raise KilnError("The CLIP has hooks, which cannot be cached: connect it from before Set CLIP Hooks.")
        if "start" in kinds:
            raise KilnError(
                f"Start frames cannot be made from a folder for {self.stock.name}: choose the text task, "
                "or pass the model's own image-to-video node through Cache from Graph."
            )

    def identity(self, kind: str) -> object:
        if kind == "mask":
            return "stock", self.stock.cell
        return self._text_identity if kind == "text" else self._latent_identity

    @cached_property
    def _text_identity(self) -> str:
        clip = self.stock.clip
        formats = sorted(map(str, clip.cond_stage_model.dtypes))
        settings = type(clip.tokenizer), clip.layer_idx, clip.tokenizer_options
        return identity(clip.patcher, *settings, formats, self.stock.dtype)

    @cached_property
    def _latent_identity(self) -> str:
        return identity(self.stock.vae.patcher, self.stock.vae.vae_dtype)

    def latent_shape(self, frames: int, height: int, width: int) -> Shape:
        return self.stock.latent_shape(frames, height, width)

    def condition_widths(self) -> dict[str, int]:
        return {}

    def token_count(self, text: Tensors) -> int:
        if conditioning.CONTEXT not in text or not text[conditioning.CONTEXT].numel():
            raise ValueError("it has no tokens")
        return text[conditioning.CONTEXT].shape[-2]

    def foreign_cache(self, roots: Roots) -> None:
        return None

    @contextmanager
    def encoder(self, kind: str, progress: Progress, report: Report) -> Iterator[Encode]:
        if kind == "latents" and VaeOptions(tile=self.options.tile) != self.options:
            report.not_engaged["VAE precision and convolution settings"] = "ComfyUI runs its own VAE in its own way"
        yield self._text_entry if kind == "text" else partial(self._latent_entry, report)

    @contextmanager
    def decoder(self, progress: Progress) -> Iterator[Callable[[Tensor], Tensor]]:
        yield lambda latent: self.decode(self.stock.host_latent(latent[None].float()))

    @torch.inference_mode()
    def prompt(self, text: str) -> list[object]:
        """What CLIP Text Encode gives."""
        return self.stock.clip.encode_from_tokens_scheduled(self.stock.clip.tokenize(text), show_pbar=False)

    @torch.inference_mode()
    def decode(self, latent: Tensor) -> Tensor:
        """One row, to [frames, height, width, 3]."""
        vae = self.stock.vae
        cells = self.tile // self.stock.cell
        if cells and max(latent.shape[-2:]) > cells:
            pixels = vae.decode_tiled(latent, tile_x=cells, tile_y=cells, overlap=cells // _TILE_OVERLAP)
        else:
            pixels = vae.decode(latent)
        return pixels.flatten(0, -4)[..., :3].float().cpu()

    def _text_entry(self, caption: str) -> Tensors:
        if self._reads_escapes:  # In a caption, brackets are text and no emphasis.
            caption = caption.replace("(", "\\(").replace(")", "\\)")
        return conditioning.to_entry(self.prompt(caption), "The CLIP's output", self.stock.dtype)

    @cached_property
    def _reads_escapes(self) -> bool:
        tokenize = self.stock.clip.tokenize
        return repr(tokenize("\\(")) == repr(tokenize("("))

    @torch.inference_mode()
    def _latent_entry(self, report: Report, pixels: Tensor) -> Tensors:
        vae = self.stock.vae
        frames, height, width, _ = pixels.shape
        whole = self.stock.clip_length(self.latent_shape(frames, height, width)[1])
        if whole < frames:
            report.note(f"Clips of {frames} frames were cut to {whole}, the nearest length that the VAE takes.")
        picture = pixels[:whole].float() / 255
        if self.tile and max(height, width) > self.tile:
            latent = vae.encode_tiled(picture, tile_x=self.tile, tile_y=self.tile, overlap=self.tile // _TILE_OVERLAP)
        else:
            latent = vae.encode(picture)
        latent = latent[0].cpu() if latent.ndim == 5 else latent[0, :, None].cpu()
        return {"latent": latent.float() if vae.vae_dtype == torch.float32 else latent.half()}
