"""Turning the modules of a LoRA file into updates for the layers that they reach."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..errors import KilnError
from .checkpoint import Checkpoint
from .factors import PER_ROW, SCALED, Factors, rank_of, shape_of, whole
from .lora_keys import Module, flat
from .naming import Naming, WeightSlice
from .peft_config import PeftConfig
from .updates import COLUMNS, ROWS, Magnitude, Update

_CPU = torch.device("cpu")
_PARALLEL = 0.995
"""The least cosine between two copies of one change, which may differ in their number format and their alpha."""


@dataclass(frozen=True)
class Site:
    """A parameter that a LoRA's module reaches. A fused module reaches several."""

    role: str
    layer: str
    source: WeightSlice
    shape: tuple[int, ...]
    parameter: str = "weight"

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape of the whole module's parameter, with one row for each output."""
        return self.shape[0] * self.source.parts, math.prod(self.shape[1:])


def index_sites(role: str, net: nn.Module, namings: Sequence[Naming]) -> dict[str, list[Site]]:
    """The weights of `net` under each name that a LoRA may call their module by, and its biases with ".bias" added."""
    sites: dict[str, list[Site]] = defaultdict(list)
    for path, layer in net.named_modules():
        parameters = dict(layer.named_parameters(recurse=False))
        sources = [naming(f"{path}.weight") for naming in namings if "weight" in parameters]
        for name, source in {flat(source.key.removesuffix(".weight")): source for source in sources}.items():
            sites[name].append(Site(role, path, source, tuple(parameters["weight"].shape)))
            if "bias" in parameters:
                rows = replace(source, key=source.key.removesuffix("weight") + "bias")
                sites[f"{name}.bias"].append(Site(role, path, rows, tuple(parameters["bias"].shape), "bias"))
    return dict(sites)


def site_name(module: Module) -> str:
    return f"{module.target}.bias" if "diff_b" in module.keys else module.target


class ModuleReader:
    """Reads one file's modules, and remembers what its user should hear about them."""

    def __init__(self, file: Checkpoint, config: PeftConfig | None, strength: float) -> None:
        self._file = file
        self._config = config
        self._strength = strength
        self._copies = self._sums = 0
        self._by_base_norm = False
        self.config_scales: dict[str, float] = {}
        """By module, where the PEFT config gave a scale other than 1."""
        self.lacks_alpha = False

    def updates(self, modules: Sequence[tuple[Module, Sequence[Site]]]) -> list[Update]:
        """What the file holds twice, under two namings, counts once: the copy with an alpha, if only one has it."""
        updates: list[Update] = []
        by_parameter: dict[tuple[str, str], list[Update]] = defaultdict(list)
        for module, sites in sorted(modules, key=lambda pair: "alpha" not in pair[0].keys):
            for update in self._read(module, sites):
                earlier = by_parameter[update.role, update.key]
                if any(same_change(update.change(_CPU), other.change(_CPU)) for other in earlier):
                    self._copies += 1
                else:
                    self._sums += bool(earlier)
                    earlier.append(update)
                    updates.append(update)
        return updates

    def notes(self) -> Iterator[str]:
        if self._config and (scales := self.config_scales.values()):
            scale = " to ".join(f"{value:g}" for value in sorted({min(scales), max(scales)}))
            yield f"is scaled by {scale} for the alpha in {self._config.place}, which ComfyUI's own loader ignores."
        if self._by_base_norm:
            yield (
                "is a DoRA on the output axis, and is applied as ComfyUI's own loader does it, with the norms of the "
                "unchanged weights: its trainer's samples may differ."
            )
        if self._copies:
            yield f"holds {self._copies} changes twice, under two names: each is applied once."
        if self._sums:
            yield f"changes {self._sums} layers in two ways: both are applied, where ComfyUI's own loader keeps one."

    def _read(self, module: Module, sites: Sequence[Site]) -> Iterator[Update]:
        kind = module.kind
        layer = sites[0]
        assert kind
        stored = {slot: self.tensor(key) for slot, key in module.factors.items()}
        factors = {"diff" if kind == "diff" else slot: as_matrix(tensor) for slot, tensor in stored.items()}
        if shape_of(factors) != layer.matrix:
            raise self._misfit(module.example, [stored[slot] for slot in sorted(stored)], layer)
        scale = 1.0 if kind == "diff" else self.scale(module, rank_of(factors))
        magnitude = self._magnitude(module, layer)
        if "lokr_w1_a" in factors:
            factors["lokr_w1"] = whole(factors, "lokr_w1")
            del factors["lokr_w1_a"], factors["lokr_w1_b"]
        scaled = factors[SCALED[kind]] * (scale if magnitude else scale * self._strength)
        factors[SCALED[kind]] = self._finite(scaled, module.example)
        for site in sites:
            if magnitude:
                yield Update(site.role, site.layer, "dora", factors, site.source, magnitude=magnitude)
            elif kind == "lokr":
                yield Update(site.role, site.layer, kind, factors, site.source)
            elif own := own_rows(factors, site.source):
                yield Update(site.role, site.layer, kind, own, WeightSlice(site.source.key), site.parameter)

    def scale(self, module: Module, rank: int | None) -> float:
        """An alpha among the tensors goes before a config's, which a converter may have left behind."""
        if "alpha" in module.keys:
            alpha = self._file.read(module.keys["alpha"]).float().mean().item()
            return 1.0 if rank is None else alpha / rank
        scale = self._config.scale(module.name, rank) if self._config else None
        self.lacks_alpha |= scale is None
        if scale is None or scale == 1:
            return 1.0
        self.config_scales[module.name] = scale
        return scale

    def _magnitude(self, module: Module, site: Site) -> Magnitude | None:
        key = module.keys.get("dora_scale") or module.keys.get("magnitude")
        if key is None:
            return None
        lengths = self.tensor(key)
        for axis in (ROWS, COLUMNS):
            size = site.matrix[axis]
            if lengths.numel() == size and (lengths.ndim < 2 or lengths.shape[axis] == size):
                # ComfyUI cannot apply a flat vector of row lengths, so there the trainer's formula is the only one.
                by_base_norm = axis == ROWS and lengths.ndim > 1 and "dora_scale" in module.keys
                self._by_base_norm |= by_base_norm
                return Magnitude(lengths.flatten(), axis, self._strength, by_base_norm)
        raise self._misfit(key, [lengths], site)

    def tensor(self, key: str) -> Tensor:
        tensor = self._file.read(key)
        if not tensor.is_floating_point():
            raise KilnError(f"{self._file.path} holds whole numbers in {key}: choose a version that is not quantized.")
        return self._finite(tensor.float(), key)

    def _finite(self, tensor: Tensor, key: str) -> Tensor:
        if not tensor.isfinite().all():
            raise KilnError(f"{self._file.path} holds NaN or infinite values near {key}: use an earlier checkpoint.")
        return tensor

    def _misfit(self, key: str, tensors: Sequence[Tensor], site: Site) -> KilnError:
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        subject = f"{key} and the rest of its module are" if len(tensors) > 1 else f"{key} is"
        return KilnError(
            f"{self._file.path} was made for a model of another size, as {subject} {shapes} "
            f"for a {'x'.join(map(str, site.matrix))} layer: choose a LoRA for this model."
        )


def as_matrix(tensor: Tensor) -> Tensor:
    """A convolution's kernel goes into the columns, and a vector is one column."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


def own_rows(factors: Factors, source: WeightSlice) -> dict[str, Tensor]:
    """Empty if they are all zero. A fused module that began as three has zeros off its block diagonal, which go."""
    if "diff" in factors:
        rows = source.rows(factors["diff"])
        return {"diff": rows} if rows.any() else {}
    own: dict[str, Tensor] = {}
    for name in factors.keys() & PER_ROW:
        part = source.rows(factors[name])
        partner = "down" if name == "up" else name.removesuffix("a") + "b"
        live = part.any(dim=0)
        if not live.any():
            return {}
        own |= {name: part[:, live], partner: factors[partner][live]}
    return own


def same_change(one: Tensor, other: Tensor) -> bool:
    first, second = one.flatten(), other.flatten()
    return bool(first @ second >= _PARALLEL * first.norm() * second.norm())
