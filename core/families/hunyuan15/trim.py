"""The attention trim: dropping context tokens that no row attends to. A pure function of its inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...devices import uploaded


@dataclass(frozen=True)
class Streams:
    """The DiT's context as diffusers takes it: tokens [batch, length, width] and masks [batch, length]."""

    text: Tensor
    text_mask: Tensor | None
    glyphs: Tensor
    glyph_mask: Tensor | None
    image: Tensor
    """All zero, or empty, for text-to-video."""

    @property
    def length(self) -> int:
        return self.text.shape[1] + self.glyphs.shape[1] + self.image.shape[1]


@dataclass(frozen=True)
class Context:
    streams: Streams
    valid: Tensor | None
    """Bool [batch, text + glyph + image tokens]. None lets attention run unmasked."""

    def to(self, device: torch.device) -> "Context":
        *streams, valid = (
            None if tensor is None else uploaded(tensor, device)
            for tensor in (*vars(self.streams).values(), self.valid)
        )
        return Context(Streams(*streams), valid)  # type: ignore[arg-type]


class UntrimmableError(Exception):
    """These inputs should take the masked path. The message says why."""


def masked(streams: Streams) -> Context:
    """The streams as they came, with the mask that diffusers would make of them."""
    image = streams.image
    image_mask = image.ne(0).any().expand(image.shape[:2])
    masks = [_lenient(streams.text, streams.text_mask), _lenient(streams.glyphs, streams.glyph_mask), image_mask]
    return Context(streams, torch.cat(masks, dim=1))


def trimmed(streams: Streams) -> Context:
    """Raises, and changes nothing, where it cannot be sure."""
    text, text_mask = _used_columns("text", streams.text, streams.text_mask)
    if not text_mask.any(dim=1).all():
        raise UntrimmableError("a prompt has no tokens")
    glyphs, glyph_mask = _used_columns("glyph", streams.glyphs, streams.glyph_mask)
    image = streams.image if streams.image.any() else streams.image[:, :0]
    valid = torch.cat([text_mask, glyph_mask, text_mask.new_ones(image.shape[:2])], dim=1)
    return Context(Streams(text, text_mask, glyphs, glyph_mask, image), None if valid.all() else valid)


def _used_columns(name: str, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if mask is not None and (mask.shape != tokens.shape[:2] or not (mask.eq(0) | mask.eq(1)).all()):
        raise UntrimmableError(f"the {name} mask is not a 0 or 1 for each token")
    mask = _lenient(tokens, mask)
    used = mask.any(dim=0)
    return tokens[:, used], mask[:, used]


def _lenient(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Whatever is not zero counts as valid, as in diffusers. A mask may be shared by the rows, or have spare axes."""
    batch, length = tokens.shape[:2]
    if mask is None:
        return tokens.new_ones(batch, length, dtype=torch.bool)
    if mask.numel() not in (length, batch * length):
        raise ValueError(f"a mask of shape {list(mask.shape)} cannot describe {batch} rows of {length} tokens")
    return mask.bool().reshape(batch if mask.numel() > length else 1, length).expand(batch, length)
