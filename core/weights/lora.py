"""LoRA files: reading any common naming, applying without touching the base weights, and writing the host's naming."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import KilnError
from .checkpoint import Checkpoint
from .naming import Naming, Source

_KEY = re.compile(r"(.+?)\.(lora_down|lora_up|lora_A|lora_B|lora\.down|lora\.up|alpha)(\.default)?(\.weight)?")
_ROLES = {"lora_down": "down", "lora_A": "down", "lora.down": "down", "alpha": "alpha"}
_DENOISER = re.compile(r"^(lora_unet_|(base_model\.model\.)?((model\.)?diffusion_model\.|transformer\.|net\.)?)")


@dataclass(frozen=True)
class Site:
    """A linear layer that a LoRA's module reaches. A fused module reaches several."""

    role: str
    layer: str
    source: Source
    shape: tuple[int, int]


@dataclass(frozen=True)
class Update:
    """Adds `up @ down` to a layer's weight."""

    role: str
    layer: str
    down: Tensor
    up: Tensor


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
            modules[flat(match[1])][_ROLES.get(match[2], "up")] = key
    matched = {name: keys for name, keys in modules.items() if name in sites and {"down", "up"} <= keys.keys()}
    if not matched:
        example = f", such as {next(iter(file.tensors))}," if file.tensors else ""
        raise KilnError(
            f"None of the {len(file.tensors)} tensors in {path}{example} is a LoRA weight for {model}: "
            f"choose a plain LoRA that was trained for {model}."
        )
    updates = [update for name, keys in matched.items() for update in _updates(file, keys, sites[name], strength)]
    used = {key for keys in matched.values() for key in keys.values()}
    unused = tuple(key for key in file.tensors if key not in used)
    return Lora(path, file.digest, strength, tuple(updates), len(matched), unused)


def _updates(file: Checkpoint, keys: Mapping[str, str], sites: Sequence[Site], strength: float) -> Iterator[Update]:
    down, up = (file.read(keys[half]).float() for half in ("down", "up"))
    rows, columns = sites[0].shape[0] * sites[0].source.parts, sites[0].shape[1]
    if down.ndim != 2 or not len(down) or down.shape[1] != columns or up.shape != (rows, len(down)):
        raise KilnError(
            f"{file.path} was made for a model of another size, as {keys['down']} and its partner are "
            f"{list(down.shape)} and {list(up.shape)} for a {rows}x{columns} layer: choose a LoRA for this model."
        )
    alpha = file.read(keys["alpha"]).float().mean().item() if "alpha" in keys else len(down)
    up = up * (strength * alpha / len(down))
    if not (down.isfinite().all() and up.isfinite().all()):
        raise KilnError(f"{file.path} holds NaN or infinite values near {keys['up']}: use an earlier checkpoint.")
    for site in sites:
        part = site.source.rows(up)
        live = part.any(dim=0)  # A fused module that began as three has zeros off its block diagonal.
        if live.any():
            yield Update(site.role, site.layer, down[live], part[:, live])


@contextmanager
def applied(net: nn.Module, updates: Sequence[Update], dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Add the updates to their layers' outputs. Unlike a merge this is undone exactly, and works on 8-bit weights."""
    by_layer: dict[str, list[Update]] = defaultdict(list)
    for update in updates:
        by_layer[update.layer].append(update)
    with ExitStack() as hooks:
        for layer, group in by_layer.items():
            with torch.inference_mode(False):
                down = torch.cat([update.down for update in group]).to(device, dtype)
                up = torch.cat([update.up for update in group], dim=1).to(device, dtype)
            hooks.enter_context(net.get_submodule(layer).register_forward_hook(partial(_add_update, down, up)))
        yield


def _add_update(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + functional.linear(functional.linear(inputs[0].to(down.dtype), down), up)


def kohya_tensors(pairs: Mapping[str, tuple[Tensor, Tensor]], alpha: float, host: Naming) -> dict[str, Tensor]:
    """The file's contents for the (down, up) pair of each layer.

    Layers that the host fuses become one module: downs stacked, ups on a block diagonal, alpha grown with the rank.
    """
    modules: dict[str, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
    for layer, pair in pairs.items():
        source = host(f"{layer}.weight")
        modules["lora_unet_" + flat(source.key.removesuffix(".weight"))][source.part] = pair
    tensors = {}
    for name, parts in modules.items():
        downs, ups = zip(*(parts[part] for part in sorted(parts)), strict=True)
        tensors[f"{name}.lora_down.weight"] = torch.cat(downs)
        tensors[f"{name}.lora_up.weight"] = torch.block_diag(*ups)
        tensors[f"{name}.alpha"] = torch.tensor(float(alpha) * len(parts))
    return tensors
