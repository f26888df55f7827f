"""What the cache needs of a model. Our families and ComfyUI's own models both supply it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ..data.types import Item
from ..paths import Roots
from ..progress import Progress
from ..report import Report
from ..settings.dataset import MediaSpec

Tensors = dict[str, Tensor]

Shape = tuple[int, int, int, int]
"""Channels, frames, height and width of a latent."""


@dataclass(frozen=True)
class Given:
    """The pictures that a model is given beside the caption, each uint8 [1, height, width, 3]."""

    frames: int
    height: int
    width: int
    """Of what it is to make."""
    start: Tensor | None = None
    references: tuple[Tensor, ...] = ()


Encode = Callable[..., Tensors]
"""Makes an entry of one kind.

latents: from uint8 pixels [frames, height, width, 3].
text: from a caption, and a `Given` too if the text encoder sees pictures.
start: from a `Given`.
sound: from float32 samples [2, length].
"""


class Encoders(Protocol):
    """Bound to a device and to VAE options. Only `encoder` and `decoder` load weights.

    A kind of entry is "latents", "text", "start", "sound" or "mask".
    A latents entry holds its tensor under "latent". A start entry stands for start frames and references alike.
    """

    @property
    def title(self) -> str: ...

    @property
    def media(self) -> MediaSpec: ...

    @property
    def tile(self) -> int:
        """The side in pixels above which a picture is encoded in tiles, or 0."""

    def fitting_tile(self, frames: int, height: int, width: int) -> int:
        """`tile`, or a smaller one if such pixels are known not to fit the device with that."""

    def with_tile(self, tile: int) -> "Encoders": ...

    def check(self, kinds: Collection[str]) -> None:
        """Raise now for anything that would stop these kinds from being encoded."""

    def identity(self, kind: str) -> object:
        """A JSON value that changes with whatever changes such entries, and not with where files lie."""

    def latent_shape(self, frames: int, height: int, width: int) -> Shape: ...

    def condition_widths(self) -> dict[str, int]:
        """The width that the model needs of each tensor of encoder states, as far as it is known."""

    def token_count(self, text: Tensors) -> int:
        """Raises a ValueError, which says why, for a text entry that cannot be trained on."""

    def foreign_cache(self, roots: Roots) -> "ForeignCache | None": ...

    def encoder(self, kind: str, progress: Progress, report: Report) -> AbstractContextManager[Encode]:
        """A latent is made with `tile` and no other, as its key names that. It may run out of memory."""

    def decoder(
        self, progress: Progress, report: Report | None = None
    ) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        """From a cached latent to [frames, height, width, 3] in 0..1."""


class StaleError(Exception):
    """Another trainer's cache file does not fit the item any more. The message says how."""


class ForeignCache(ABC):
    """Reads what another trainer cached. Methods return None where it cached nothing, and never write."""

    def __init__(self, roots: Roots, tokenizers: Mapping[str, Any]) -> None:
        self.roots = roots
        self.tokenizers = tokenizers

    @abstractmethod
    def latent(self, item: Item, flipped: bool) -> Tensor | None:
        """In model space, [channels, frames, height, width]."""

    @abstractmethod
    def text(self, item: Item, text: str) -> Tensors | None: ...

    def start(self, item: Item, flipped: bool) -> Tensors | None:
        return None

    def _find(self, path: Path, made_from: Path | None = None) -> Path | None:
        if not os.path.isfile(path):
            return None
        # Two seconds is the step of FAT's clock.
        if made_from and made_from.stat().st_mtime > path.stat().st_mtime + 2:
            raise StaleError(f"{path.name} is older than {made_from.name}")
        return self.roots.check(path)
