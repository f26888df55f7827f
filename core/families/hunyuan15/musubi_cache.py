"""The safetensors files that musubi-tuner leaves in a dataset's cache folder."""

from pathlib import Path

from torch import Tensor

from ...cache.encoders import ForeignCache, StaleError
from ...data.types import Item
from ...errors import KilnError
from ...model.base import Tensors, compact
from ...weights.checkpoint import Checkpoint

SCALING_FACTOR = 1.03682
"""musubi-tuner stores raw latents, the start frame's too."""


class MusubiCache(ForeignCache):
    def latent(self, item: Item, flipped: bool) -> Tensor | None:
        file = self._latent_file(item, flipped)
        return _tensor(file, "latents_", unless="latents_image_") * SCALING_FACTOR if file else None

    def start(self, item: Item, flipped: bool) -> Tensors | None:
        file = self._latent_file(item, flipped)
        if file is None or not any(key.startswith("siglip") for key in file.tensors):
            return None
        # Only the first frame, and not the mask channel, holds anything.
        latent = _tensor(file, "latents_image_")[:-1, :1]
        return {"start_latent": latent * SCALING_FACTOR, "vision_states": _tensor(file, "siglip").half()}

    def text(self, item: Item, text: str) -> Tensors | None:
        file = self._open(item, "hv15_te")
        if file is None:
            return None
        if file.metadata.get("caption1", "").strip() != text:
            raise StaleError(f"{file.path.name} was made from another caption")
        glyphs = _tensor(file, "varlen_byt5_embed")
        states = {"states": _tensor(file, "varlen_vl_embed")}
        return compact(states | {"glyph_states": glyphs} if len(glyphs) else states)

    def _latent_file(self, item: Item, flipped: bool) -> Checkpoint | None:
        if flipped:
            return None
        if not item.timeline:
            return self._open(item, "{:04}x{:04}_hv15".format(*item.size), item.path)
        name = "{:05}-{:03}_{:04}x{:04}_hv15".format(item.start, item.frames, *item.bucket)
        file = self._open(item, name, item.path)
        window = range(item.start, item.start + item.frames)
        if file and item.source_fps is None and any(item.timeline[frame] != frame for frame in window):
            raise StaleError(f"{file.path.name} holds the clip at its own frame rate, not resampled")
        return file

    def _open(self, item: Item, suffix: str, made_from: Path | None = None) -> Checkpoint | None:
        path = self._find(
            (item.cache_directory or item.path.parent) / f"{item.path.stem}_{suffix}.safetensors", made_from
        )
        if path is None:
            return None
        try:
            file = Checkpoint.open(path)
        except KilnError as error:
            raise StaleError(f"{path.name} is damaged") from error
        if file.metadata.get("architecture") != "hunyuan_video_1_5":
            raise StaleError(f"{path.name} was made for another model")
        return file


def _tensor(file: Checkpoint, prefix: str, unless: str | None = None) -> Tensor:
    """Keys end in their sizes and number format, which vary."""
    for key in file.tensors:
        if key.startswith(prefix) and not (unless and key.startswith(unless)) and len(file.shape(key)) > 1:
            return file.read(key).float()
    raise StaleError(f"{file.path.name} lacks {prefix.rstrip('_')}")
