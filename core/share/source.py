"""A LoRA file read without its model, one layer at a time."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..errors import KilnError
from ..weights.checkpoint import Checkpoint
from ..weights.factors import SCALED, Factors, kind_of, rank_of, shape_of
from ..weights.lora import notes_on_the_file
from ..weights.lora_checks import refuse_broken
from ..weights.lora_keys import Module, sort_keys
from ..weights.lora_modules import ModuleReader, as_matrix, same_change
from ..weights.peft_config import read_peft_config
from .algebra import dense, size_of
from .architectures import Architecture, recognise
from .names import LayerName, by_reach, parse_name

_CORES = {
    "lora_mid.weight": ("down", None),
    "hada_t1": ("hada_w1_b", "hada_w1_a"),
    "hada_t2": ("hada_w2_b", "hada_w2_a"),
    "lokr_t2": ("lokr_w2_b", "lokr_w2_a"),
}
"""A convolution's Tucker cores: the factor that each is multiplied into, and the one that is then stored transposed."""
_MAGNITUDES = ("dora_scale", "magnitude")


@dataclass(frozen=True, eq=False)
class Layer:
    """One module of a file."""

    module: Module
    prefix: str
    name: LayerName
    keys: Mapping[str, str]
    """Of its factors and cores, by what each is."""
    skeleton: Factors
    """Its factors as matrices without values."""
    kernel: tuple[int, ...] | None
    """A convolution's, if the file tells."""
    scale: float
    """alpha / rank."""

    @property
    def kind(self) -> str:
        return str(self.module.kind)

    @property
    def shape(self) -> tuple[int, int]:
        return size_of(self.skeleton)

    @property
    def magnitudes(self) -> dict[str, str]:
        """A DoRA's keys."""
        return {slot: key for slot, key in self.module.keys.items() if slot in _MAGNITUDES}


class Source:
    def __init__(self, path: Path) -> None:
        self.file = file = Checkpoint.open(path)
        self._reader = ModuleReader(file, read_peft_config(file), 1.0)
        self._notes: list[str] = []
        contents = sort_keys(file.tensors, ())
        if not any(module.factors for module in contents.modules):
            example = f", such as {next(iter(file.tensors))}," if file.tensors else ""
            raise KilnError(
                f"None of the {len(file.tensors)} tensors in {path}{example} is part of a LoRA, LoKr, LoHa, DoRA or "
                "weight difference: choose a LoRA file."
            )
        refuse_broken(file, contents, contents.modules)
        layers = [self._layer(module) for module in contents.modules]
        cores = {key for layer in layers for key in layer.keys.values()}
        self.others = [key for key in (*contents.unknown, *contents.inert) if key not in cores]
        """The tensors that belong to no layer."""
        self.unknown = [key for key in contents.unknown if key not in cores]
        """Those of them that may change a weight."""
        self.layers = self._without_copies(layers)

    @cached_property
    def inputs(self) -> dict[str, int]:
        """Of each layer of the diffusion model, by its flat name."""
        own = (layer for layer in self.layers if not layer.name.text_encoder)
        return {layer.name.flat: layer.shape[1] for layer in sorted(own, key=lambda layer: layer.shape[1])}

    @cached_property
    def architecture(self) -> Architecture | None:
        return recognise(self.inputs)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {self.file.dtype(key) for layer in self.layers for key in layer.keys.values()}

    def text(self, key: str) -> str:
        """From the metadata. kohya's trainers write "None" for what was not set."""
        value = str(self.file.metadata.get(key, ""))
        return "" if value == "None" else value

    def notes(self) -> list[str]:
        """Each finishes a sentence that starts with the file's name."""
        return [*notes_on_the_file(self.file, (), self._reader), *self._reader.notes(), *self._notes]

    def describe_others(self) -> str:
        return f"tensors of another kind ({len(self.others)}, such as {self.others[0]})"

    def read(self, keys: Mapping[str, str]) -> dict[str, Tensor]:
        """In fp32, and in the shapes that the file has them in."""
        return {slot: self._reader.tensor(key) for slot, key in keys.items()}

    def change(self, layer: Layer, weight: float = 1.0) -> dict[str, Tensor]:
        """As matrices, with alpha multiplied in."""
        factors = _matrices(self.read(layer.keys))
        factors[scaled_slot(factors)] *= layer.scale * weight
        return factors

    def _layer(self, module: Module) -> Layer:
        file = self.file
        cores = {slot: key for slot in _CORES if (key := f"{module.name}.{slot}") in file}
        keys = module.factors | cores
        stored = {slot: torch.empty(file.shape(key), device="meta") for slot, key in keys.items()}
        skeleton = _matrices(stored) if _cores_fit(stored) else {}
        if not kind_of(skeleton) or not shape_of(skeleton):
            shapes = " and ".join(str(list(tensor.shape)) for tensor in stored.values())
            raise KilnError(
                f"{file.path} is damaged, as {module.example} and the rest of its module are {shapes}, which do not "
                "fit each other: download it again."
            )
        scale = 1.0 if module.kind == "diff" else self._reader.scale(module, rank_of(skeleton))
        if not torch.tensor(scale).isfinite():
            raise KilnError(f"{file.path} has a NaN or infinite alpha near {module.example}: download it again.")
        kernels = [tuple(tensor.shape[2:]) for tensor in stored.values() if tensor.ndim > 2]
        prefix, name = parse_name(module.name, bias="diff_b" in keys)
        return Layer(module, prefix, name, keys, skeleton, max(kernels, default=None), scale)

    def _without_copies(self, layers: list[Layer]) -> list[Layer]:
        """What the file holds twice, for two loaders, counts once: the copy with an alpha, if only one has it."""
        by_name: dict[LayerName, list[Layer]] = defaultdict(list)
        for layer in sorted(layers, key=lambda layer: ("alpha" not in layer.module.keys, by_reach(layer.prefix))):
            earlier = by_name[layer.name]
            twins = (other for other in earlier if other.shape == layer.shape)
            if not any(same_change(dense(self.change(layer)), dense(self.change(other))) for other in twins):
                earlier.append(layer)
        kept = [layer for name in sorted(by_name, key=_in_order) for layer in by_name[name]]
        if copies := len(layers) - len(kept):
            self._notes.append(f"holds {copies} changes twice, under two names: each counts once.")
        if sums := len(kept) - len(by_name):
            self._notes.append(f"changes {sums} layers in two ways: both count, where ComfyUI's own loader keeps one.")
        return kept


def scaled_slot(tensors: Mapping[str, Tensor]) -> str:
    """The factor to multiply, so as to scale the whole change."""
    return next(slot for slot in (*SCALED.values(), "lokr_w1_a", "diff_b") if slot in tensors)


def _in_order(name: LayerName) -> tuple[int, str, bool]:
    """Block 2 comes before block 10."""
    return name.text_encoder, re.sub(r"\d+", lambda number: number[0].zfill(6), name.flat), name.bias


def _cores_fit(stored: Mapping[str, Tensor]) -> bool:
    cores = ((stored[slot], stored.get(into)) for slot, (into, _) in _CORES.items() if slot in stored)
    return all(core.ndim > 2 and into is not None and core.shape[1:2] == into.shape[:1] for core, into in cores)


def _matrices(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    factors = {"diff" if slot == "diff_b" else slot: as_matrix(tensor) for slot, tensor in stored.items()}
    for slot, (into, transposed) in _CORES.items():
        if factors.pop(slot, None) is not None:
            factors[into] = torch.einsum("ijk,jr->irk", stored[slot].flatten(2), factors[into]).flatten(1)
            if transposed in factors:
                factors[transposed] = factors[transposed].T
    return factors
