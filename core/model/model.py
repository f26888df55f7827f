"""A model as an immutable recipe: files, LoRAs and settings. Changing one returns a copy."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..accel.hardware import describe
from ..devices import dtype_name, pick_dtype
from ..errors import KilnError
from ..limits import within
from ..progress import Progress, silent
from ..report import Report
from ..settings.accel import AccelSettings, StepCacheSettings
from ..settings.dataset import MediaSpec
from ..settings.model import Defaults
from ..weights.lora import Lora, Site, flat, index_sites, read_lora
from ..weights.spec import NetworkSpec
from ..wording import advice
from .base import Family, Loaded
from .component import Component
from .placement import DevicePlacement, device_for
from .tokenizers import TokenizerFolder


@dataclass(frozen=True, eq=False)
class Model:
    family: Family
    name: str
    components: Mapping[str, Component]
    tokenizers: Mapping[str, TokenizerFolder]
    defaults: Defaults
    precision: str = "auto"
    loras: tuple[Lora, ...] = ()
    step_cache: StepCacheSettings | None = None
    accel: AccelSettings = field(default_factory=AccelSettings)
    prompts: dict[object, Any] = field(default_factory=dict, repr=False)
    """What `prompts.encode_texts` remembers. Shared by all copies, like the components."""

    @property
    def media(self) -> MediaSpec:
        frames = self.defaults.clip_frames or self.defaults.frames
        return MediaSpec(self.defaults.resolution, frames, self.family.video, fps=self.defaults.fps)

    @property
    def specs(self) -> dict[str, NetworkSpec]:
        return {role: component.spec for role, component in self.components.items()}

    def spec(self, role: str) -> NetworkSpec:
        if role not in self.components:
            part = self.family.parts[role]
            remedy = advice(nodes=f"choose it as {role} in Load Model", command=f"pass --{role.replace('_', '-')}")
            raise KilnError(f"This job needs the {part.title}, which {self.name} was loaded without: {remedy}.")
        return self.components[role].spec

    def check(self, roles: Sequence[str]) -> None:
        """Raise now for anything that would stop these parts from loading."""
        for role in roles:
            _ = self.spec(role).skeleton
        if set(roles) & set(self.family.text_roles):
            for tokenizer in self.tokenizers.values():
                _ = tokenizer.digest
        self.family.check_fit(self.specs)

    def check_text(self, text: str, *, weighted: bool = False) -> None:
        """Raise now if the text encoders would refuse it."""
        tokenizers = {name: folder.tokenizer for name, folder in self.tokenizers.items()}
        self.family.check_text(tokenizers, text, weighted=weighted)

    def blocks(self, role: str) -> list[nn.Module]:
        """Without weights."""
        return self.family.parts[role].blocks(self.spec(role).skeleton)

    def with_lora(self, path: Path, strength: float = 1.0) -> "Model":
        self.family.require_loras()
        within("LoRA strength", strength, -100, 100)
        sites: dict[str, list[Site]] = {}
        absent: dict[str, str] = {}
        for role, part in self.family.parts.items():
            if role not in self.components:
                absent |= {flat(naming("").key): part.title for naming in part.lora_namings}
            elif part.lora_namings:
                sites |= index_sites(role, self.spec(role).skeleton, part.lora_namings)
        blocks = len(self.family.parts["dit"].blocks(self.spec("dit").skeleton)) if "dit" in self.components else None
        lora = read_lora(path, sites, strength, self.family.title, blocks=blocks, absent=absent)
        return replace(self, loras=(*self.loras, lora))

    def identity(self, roles: Sequence[str], *, loras: bool = True) -> str:
        """Changes with whatever changes these parts' output, and not with where their files lie."""
        facts = [self.family.name, *(self.spec(role).digest for role in roles)]
        if set(roles) & set(self.family.text_roles):
            facts += [tokenizer.digest for tokenizer in self.tokenizers.values()]
        for lora in self.loras:
            if loras and any(update.role in roles for update in lora.updates):
                facts.append(f"{lora.digest} {lora.strength}")
        return hashlib.sha256("\n".join(facts).encode()).hexdigest()

    @contextmanager
    def use(
        self,
        roles: Sequence[str],
        device: torch.device,
        progress: Progress = silent,
        *,
        precision: str = "auto",
        keep: bool = True,
        report: Report | None = None,
        training: bool = False,
    ) -> Iterator[Loaded]:
        """These parts on `device` with their LoRAs and accelerators. Only their weights may stay there afterwards."""
        self.check(roles)
        device = device_for([self.family.parts[role] for role in roles], device)
        placement = self.placement(device, precision, report, training, roles=roles)
        with ExitStack() as stack:
            nets = {}
            for role in roles:
                updates = [update for lora in self.loras for update in lora.updates if update.role == role]
                nets[role] = placement.enter(stack, role, self.components[role], updates, progress, keep)
            needed = self.tokenizers if set(roles) & set(self.family.text_roles) else {}
            tokenizers = {name: folder.tokenizer for name, folder in needed.items()}
            yield Loaded(nets, device, placement.dtype, tokenizers, reference=self.accel.tier == "off")

    def placement(
        self,
        device: torch.device,
        precision: str = "auto",
        report: Report | None = None,
        training: bool = False,
        *,
        roles: Sequence[str] = ("dit",),
    ) -> DevicePlacement:
        dtype = self.dtype(device, precision, roles)
        return DevicePlacement(self.family, self.accel, describe(device), dtype, report or Report(), training)

    def arithmetic(self, roles: Sequence[str], device: torch.device, precision: str = "auto") -> str:
        """The number formats that these parts compute in, for cache keys."""
        device = device_for([self.family.parts[role] for role in roles], device)
        placement = self.placement(device, precision, roles=roles)
        converters = [placement.quantization(role, self.components[role]) for role in roles]
        return " ".join([str(placement.dtype), *(converter.scheme for converter in converters if converter)])

    def replica(self) -> "Model":
        """The same recipe with networks of its own, for a second device."""
        return replace(self, components={role: component.replica for role, component in self.components.items()})

    def dtype(self, device: torch.device, precision: str = "auto", roles: Sequence[str] = ("dit",)) -> torch.dtype:
        """That these parts compute in when they are used together. `precision` overrides the model's own."""
        if precision != "auto":
            return pick_dtype(precision, device)
        safe = all(self.family.parts[role].fp16_safe for role in roles)
        return pick_dtype("auto" if self.precision == "fp16" and not safe else self.precision, device, fp16_safe=safe)

    def cache_precision(self, device: torch.device, precision: str = "auto") -> str:
        """The VAE's, when it encodes for a cache. That is fp16 only on request: an error there would be trained on."""
        if precision != "auto":
            return precision
        return dtype_name(pick_dtype("auto" if self.precision == "fp16" else self.precision, device))

    def to_model_space(self, raw: Tensor) -> Tensor:
        mean, deviation = self._statistics(raw)
        return (raw.float() - mean) / deviation

    def to_raw(self, latent: Tensor) -> Tensor:
        mean, deviation = self._statistics(latent)
        return latent.float() * deviation + mean

    def _statistics(self, like: Tensor) -> list[Tensor]:
        values = self.family.latent_statistics(self.spec("vae"))
        return [value.to(like.device).view(-1, 1, 1, 1) for value in values]
