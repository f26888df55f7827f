"""LoRA, LoKr and LoHa files, in any common naming."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from ..errors import KilnError
from .checkpoint import Checkpoint
from .factors import PER_ROW, SCALED, Factors, kind_of, rank_of, shape_of, whole
from .naming import Naming, WeightSlice

_KEY = re.compile(r"(.+?)\.(lora[._](?:down|up)|lora_[AB]|(?:lokr|hada)_\w+|alpha)(\.default)?(\.weight)?")
_FACTORS = {
    "lora_down": "down",
    "lora.down": "down",
    "lora_A": "down",
    "lora_up": "up",
    "lora.up": "up",
    "lora_B": "up",
}
_DENOISER = re.compile(r"^(lora_unet_|(base_model\.model\.)?((model\.)?diffusion_model\.|transformer\.|net\.)?)")


@dataclass(frozen=True)
class Site:
    """A linear layer that a LoRA's module reaches. A fused module reaches several."""

    role: str
    layer: str
    source: WeightSlice
    shape: tuple[int, int]


@dataclass(frozen=True)
class Update:
    """A change to one layer's weight."""

    role: str
    layer: str
    kind: str
    factors: Factors
    """With strength and alpha multiplied in."""
    source: WeightSlice
    """Which of the product's rows are this layer's. Only a LoKr has others, as its factors cannot be cut."""


@dataclass(frozen=True, eq=False)
class Lora:
    path: Path
    digest: str
    strength: float
    updates: tuple[Update, ...]
    matched: int
    """Modules of the file that found a layer."""
    unused: tuple[str, ...]
    """Tensors of the file that were not applied."""

    def summary(self) -> str:
        text = f"{self.matched} modules matched, strength {self.strength:g}"
        return text + (f"; {len(self.unused)} tensors NOT applied, such as {self.unused[0]}" if self.unused else "")


def flat(name: str) -> str:
    """A module's name without its wrapper's prefix, and with underscores for dots, as kohya's trainers write it."""
    return _DENOISER.sub("", name).replace(".", "_")


def index_sites(role: str, net: nn.Module, namings: Sequence[Naming]) -> dict[str, list[Site]]:
    """The linear layers of `net` under each name that a LoRA may call them by."""
    sites: dict[str, list[Site]] = defaultdict(list)
    for path, layer in net.named_modules():
        if isinstance(layer, nn.Linear):
            sources = (naming(f"{path}.weight") for naming in namings)
            for name, source in {flat(source.key.removesuffix(".weight")): source for source in sources}.items():
                sites[name].append(Site(role, path, source, (layer.out_features, layer.in_features)))
    return dict(sites)


def read_lora(path: Path, sites: Mapping[str, Sequence[Site]], strength: float, model: str) -> Lora:
    file = Checkpoint.open(path)
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in file.tensors:
        if match := _KEY.fullmatch(key):
            modules[flat(match[1])][_FACTORS.get(match[2], match[2])] = key
    matched = {name: keys for name, keys in modules.items() if name in sites and kind_of(keys)}
    if not matched:
        example = f", such as {next(iter(file.tensors))}," if file.tensors else ""
        raise KilnError(
            f"None of the {len(file.tensors)} tensors in {path}{example} is a LoRA weight for {model}: "
            f"choose a LoRA, LoKr or LoHa that was trained for {model}."
        )
    updates = [update for name, keys in matched.items() for update in _updates(file, keys, sites[name], strength)]
    used = {key for keys in matched.values() for key in keys.values()}
    unused = tuple(key for key in file.tensors if key not in used)
    return Lora(path, file.digest, strength, tuple(updates), len(matched), unused)


def _updates(file: Checkpoint, keys: Mapping[str, str], sites: Sequence[Site], strength: float) -> Iterator[Update]:
    factors = {name: file.read(key).float() for name, key in keys.items()}
    alpha, kind = factors.pop("alpha", None), kind_of(keys)
    assert kind
    rows, columns = sites[0].shape[0] * sites[0].source.parts, sites[0].shape[1]
    example = keys[min(factors)]
    if shape_of(factors) != (rows, columns):
        shapes = " and ".join(str(list(factors[name].shape)) for name in sorted(factors))
        raise KilnError(
            f"{file.path} was made for a model of another size, as {example} and the rest of its module are "
            f"{shapes} for a {rows}x{columns} layer: choose a LoRA for this model."
        )
    rank = rank_of(factors)
    if "lokr_w1_a" in factors:
        factors["lokr_w1"] = whole(factors, "lokr_w1")
        del factors["lokr_w1_a"], factors["lokr_w1_b"]
    scale = strength if alpha is None or rank is None else strength * alpha.mean().item() / rank
    factors[SCALED[kind]] = factors[SCALED[kind]] * scale
    if not all(factor.isfinite().all() for factor in factors.values()):
        raise KilnError(f"{file.path} holds NaN or infinite values near {example}: use an earlier checkpoint.")
    for site in sites:
        if kind == "lokr":
            yield Update(site.role, site.layer, kind, factors, site.source)
        elif own := _own_rows(factors, site.source):
            yield Update(site.role, site.layer, kind, own, WeightSlice(site.source.key))


def _own_rows(factors: Factors, source: WeightSlice) -> dict[str, Tensor]:
    """Empty if they are all zero. A fused module that began as three has zeros off its block diagonal, which go."""
    own: dict[str, Tensor] = {}
    for name in factors.keys() & PER_ROW:
        part, partner = source.rows(factors[name]), "down" if name == "up" else name.removesuffix("a") + "b"
        live = part.any(dim=0)
        if not live.any():
            return {}
        own |= {name: part[:, live], partner: factors[partner][live]}
    return own
