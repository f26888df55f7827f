"""`Encoders` over one of our families."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..cache.encoders import Encode, ForeignCache, Given, Shape, Tensors
from ..errors import KilnError
from ..model import vae
from ..model.base import Loaded, compact
from ..model.memory import with_room_for_text
from ..model.model import Model
from ..model.vae_fit import fitting_tile
from ..paths import Roots
from ..progress import Progress
from ..report import Report
from ..settings.dataset import MediaSpec
from ..settings.model import VaeOptions


@dataclass(frozen=True)
class FamilyEncoders:
    model: Model
    device: torch.device
    options: VaeOptions = field(default_factory=VaeOptions)

    @property
    def title(self) -> str:
        return self.model.family.title

    @property
    def media(self) -> MediaSpec:
        self.model.family.require_training()
        return self.model.media

    @property
    def tile(self) -> int:
        return vae.resolved(self.model, self.options).tile or 0

    def fitting_tile(self, frames: int, height: int, width: int) -> int:
        options = replace(self.options, precision=self._precision)
        return fitting_tile(self.model, options, (frames, height, width), self.device, encoding=True)

    def with_tile(self, tile: int) -> "FamilyEncoders":
        return replace(self, options=replace(self.options, tile=tile))

    def check(self, kinds: Collection[str]) -> None:
        self.model.family.require_training()
        if "start" in kinds and not self.model.family.start_roles:
            raise KilnError(f"{self.title} takes no start image: choose the text task instead of image-to-video.")
        self.model.check([role for kind in kinds for role in self._roles(kind)])

    def identity(self, kind: str) -> object:
        if kind == "mask":
            return self.model.family.name
        roles = self._roles(kind)
        if kind == "start":  # Its key also holds the latent's, and with it the precision.
            return self.model.identity(roles)
        precision = self._precision if kind == "latents" else "auto"
        return self.model.identity(roles), self.model.arithmetic(roles, self.device, precision)

    def latent_shape(self, frames: int, height: int, width: int) -> Shape:
        return self.model.family.latent_shape(self.model.spec("vae"), frames, height, width)

    def condition_widths(self) -> dict[str, int]:
        return self.model.family.condition_widths(self.model.specs)

    def token_count(self, text: Tensors) -> int:
        if any(name.endswith("ids") and ids.is_floating_point() for name, ids in text.items()):
            raise ValueError("its token ids are not integers")
        if not all(map(len, text.values())):
            raise ValueError("it has no tokens")
        return max(map(len, text.values()))

    def foreign_cache(self, roots: Roots) -> ForeignCache | None:
        reader = self.model.family.foreign_cache
        if reader is None:
            return None
        return reader(roots, {name: folder.tokenizer for name, folder in self.model.tokenizers.items()})

    @contextmanager
    def encoder(self, kind: str, progress: Progress, report: Report) -> Iterator[Encode]:
        model = with_room_for_text(self.model, self.device) if kind == "text" else self.model
        precision = "auto" if kind == "text" else self._precision
        entries: dict[str, Callable[..., Tensors]] = {
            "text": self._text_entry,
            "latents": partial(self._latent_entry, report),
            "start": partial(self._start_entry, report),
        }
        roles = self._roles(kind)
        with model.use(roles, self.device, progress, precision=precision, keep=False, report=report) as loaded:
            yield partial(entries[kind], loaded)

    @contextmanager
    def decoder(self, progress: Progress, report: Report | None = None) -> Iterator[Callable[[Tensor], Tensor]]:
        with self.model.use(["vae"], self.device, progress, precision=self._precision, keep=False) as loaded:
            yield lambda latent: vae.decode(self.model, loaded, latent[None], self.options, report=report)

    @property
    def _precision(self) -> str:
        return self.model.cache_precision(self.device, self.options.precision)

    def _roles(self, kind: str) -> tuple[str, ...]:
        family = self.model.family
        return {"latents": ("vae",), "text": family.text_roles, "start": family.start_roles, "mask": ()}[kind]

    def _text_entry(self, loaded: Loaded, text: str) -> Tensors:
        return compact(self.model.family.encode_text(loaded, text))

    def _latent_entry(self, report: Report, loaded: Loaded, pixels: Tensor) -> Tensors:
        """A 16-bit VAE's latent is kept in fp16, which holds more digits than it computed."""
        latent = vae.encode(self.model, loaded, vae.to_signed(pixels), self.options, report, keep_tile=True)[0]
        return {"latent": latent if loaded.dtype == torch.float32 else latent.half()}

    def _start_entry(self, report: Report, loaded: Loaded, given: Given) -> Tensors:
        """The latent keeps its precision, like any other."""
        assert given.start is not None
        tensors = vae.encode_start(self.model, loaded, vae.to_signed(given.start), self.options, report, keep_tile=True)
        return compact(tensors) | {"start_latent": tensors["start_latent"]}
