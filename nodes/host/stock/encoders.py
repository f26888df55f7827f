"""`Encoders` over the user's CLIP and VAE. The host loads and offloads them as it does in any workflow."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from ....core.cache.encoders import Encode, Given, Shape, Tensors
from ....core.errors import KilnError
from ....core.media.types import Sound
from ....core.model.retrying import first_that_fits, with_smaller_tiles
from ....core.patching import patched
from ....core.paths import Roots
from ....core.progress import Progress
from ....core.report import Report
from ....core.settings.dataset import MediaSpec
from ....core.settings.model import VaeOptions
from . import conditioning
from .identity import identity
from .model import StockModel
from .objective import DENOISE_MASK, GIVEN_LATENT, SOUND
from .pictures import NO_TEXT, reads_prompt, with_pictures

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

    def fitting_tile(self, frames: int, height: int, width: int) -> int:
        """The host makes room by moving its models, so only a try can tell."""
        return self.tile

    def with_tile(self, tile: int) -> "StockEncoders":
        return replace(self, options=replace(self.options, tile=tile))

    def check(self, kinds: Collection[str]) -> None:
        stock, clip = self.stock, self.stock.clip
        stock.check()
        if clip.apply_hooks_to_conds or clip.patcher.forced_hooks:
            raise KilnError("The CLIP has hooks, which cannot be cached: connect it from before Set CLIP Hooks.")
        if "start" in kinds and not stock.recipe.start:
            raise KilnError(
                f"Framekiln knows of no start frame that {stock.name} takes: choose the text task, "
                "or pass the model's own image-to-video node through Cache from Graph."
            )
        if "start" in kinds and stock.recipe.vision_crop and not stock.clip_vision:
            raise KilnError(f"{stock.title} also sees its start frame through CLIP vision: connect clip_vision.")

    def identity(self, kind: str) -> object:
        stock, recipe = self.stock, self.stock.recipe
        if kind == "mask":
            return "stock", stock.cell
        if kind == "sound":
            return identity(stock.audio_vae.patcher, stock.audio_vae.vae_dtype, repr(recipe.track))
        if kind == "references":  # Its key also holds the latent's, and with it the VAE.
            return repr(recipe.edit)
        if kind == "start":
            return repr(recipe.start), recipe.vision_crop and identity(stock.clip_vision.patcher, recipe.vision_crop)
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
        entries: dict[str, Encode] = {
            "text": self._text_entry,
            "latents": partial(self._latent_entry, report),
            "start": partial(self._start_entry, report),
            "sound": self._sound_entry,
        }
        yield entries[kind]

    @contextmanager
    def decoder(self, progress: Progress, report: Report | None = None) -> Iterator[Callable[[Tensor], Tensor]]:
        yield lambda latent: self.decode(self.stock.host_latent(latent[None].float()), report)

    @torch.inference_mode()
    def prompt(self, text: str) -> list[Any]:
        """What CLIP Text Encode gives."""
        return self.stock.clip.encode_from_tokens_scheduled(self.stock.clip.tokenize(text), show_pbar=False)

    @torch.inference_mode()
    def conditioned(self, text: str, given: Given) -> tuple[list[Any], Any]:
        """The CONDITIONING with the pictures, and a LATENT that holds the start frame or else None."""
        nodes = self.stock.recipe.start * (given.start is not None) + self.stock.recipe.edit * bool(given.references)
        return with_pictures(self.stock, given, NO_TEXT if reads_prompt(nodes) else self.prompt(text), text)

    @torch.inference_mode()
    def decode_sound(self, latent: Tensor) -> Sound:
        vae = self.stock.audio_vae
        samples = vae.decode(latent)[0].T.float().cpu().clamp(-1, 1).nan_to_num().expand(2, -1)
        return Sound(samples.numpy(), int(getattr(vae, "audio_sample_rate_output", vae.audio_sample_rate)))

    @torch.inference_mode()
    def decode(self, latent: Tensor, report: Report | None = None) -> Tensor:
        """One row, to [frames, height, width, 3]. If memory runs out, in smaller tiles."""
        vae, cell = self.stock.vae, self.stock.cell

        def attempt(options: VaeOptions) -> Tensor:
            cells = (options.tile or 0) // cell
            if cells and max(latent.shape[-2:]) > cells:
                return vae.decode_tiled(latent, tile_x=cells, tile_y=cells, overlap=cells // _TILE_OVERLAP)
            with _in_one_piece(vae, "decode"):
                return vae.decode(latent)

        tries = [self.options, *with_smaller_tiles(self.options, cell * max(latent.shape[-2:]))]
        return first_that_fits(attempt, tries, "Decoding", report or Report()).flatten(0, -4)[..., :3].float().cpu()

    def _text_entry(self, caption: str, given: Given | None = None) -> Tensors:
        if self._reads_escapes:  # In a caption, brackets are text and no emphasis.
            caption = caption.replace("(", "\\(").replace(")", "\\)")
        made, latent = self.conditioned(caption, given) if given else (self.prompt(caption), None)
        return conditioning.to_entry(made, "The CLIP's output", self.stock.dtype) | _given_frames(latent)

    @torch.inference_mode()
    def _start_entry(self, report: Report, given: Given) -> Tensors:
        if given.start is not None and given.frames == 1:
            report.note("A still is its own start frame, and teaches image-to-video next to nothing.")
        made, latent = with_pictures(self.stock, given, NO_TEXT)
        return conditioning.to_entry(made, "The pictures' conditioning", name=conditioning.GIVEN) | _given_frames(
            latent
        )

    @torch.inference_mode()
    def _sound_entry(self, samples: Tensor) -> Tensors:
        vae, length = self.stock.audio_vae, samples.shape[1]
        # The host would crop an uneven length at both ends, and so shift the sound.
        padded = functional.pad(samples, (0, -length % vae.spacial_compression_encode()))
        latent = vae.encode(padded.T[None])[0]
        return {SOUND: latent[tuple(map(slice, self.stock.sound_shape(length / vae.audio_sample_rate)))].float().cpu()}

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
            with _in_one_piece(vae, "encode"):
                latent = vae.encode(picture)
        latent = latent[0].cpu() if latent.ndim == 5 else latent[0, :, None].cpu()
        return {"latent": latent.float() if vae.vae_dtype == torch.float32 else latent.half()}


def _in_one_piece(vae: Any, verb: str) -> AbstractContextManager[None]:
    """Short of memory, the host turns to tiles of its own, which neither our report nor a cache key would show."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise torch.OutOfMemoryError(f"The VAE ran out of memory, and could not {verb} in one piece.")

    return patched(vae, **dict.fromkeys([f"{verb}_tiled_", f"{verb}_tiled_3d", f"_{verb}_tiled_owned"], refuse))


def _given_frames(latent: Any) -> Tensors:
    if latent is None:
        return {}
    mask = latent["noise_mask"][0].float().cpu()
    frames = int((mask < 1).transpose(0, 1).flatten(1).any(dim=1).sum())
    return {DENOISE_MASK: mask, GIVEN_LATENT: latent["samples"][0, :, :frames].to("cpu", copy=True)}
