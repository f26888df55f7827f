"""The factors that a run trains, as a side branch of each chosen layer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...patching import as_forward, patched
from ...settings.train import TrainSettings
from ...weights.factors import SCALED, Factors, fuse, multiply, rank_of
from ...weights.quantized import dense_weight
from .in_place import can_add_in_place, with_lora
from .layers import Layer
from .magnitudes import MAGNITUDE, Lengths, ReadWeight, measure

_ZERO = ("up", "lokr_w2", "lokr_w2_a", "hada_w2_a", MAGNITUDE)
"""One factor of each kind starts at zero, so that training starts from the base model."""
_FILE_NAMES = {"down": "lora_down.weight", "up": "lora_up.weight", MAGNITUDE: "dora_scale"}


class Adapter:
    """In fp32 whatever the base is, and drawn from the run's own seed."""

    @torch.inference_mode(False)
    def __init__(self, layers: Sequence[Layer], settings: TrainSettings, device: torch.device) -> None:
        assert settings.alpha and settings.rank
        self.kind = settings.adapter
        self.alpha = settings.alpha
        self.rank = settings.rank
        self._modules: dict[str, list[str]] = defaultdict(list)
        for layer in sorted(layers, key=lambda layer: layer.part):
            self._modules[layer.module].append(layer.path)

        generator = torch.Generator().manual_seed(settings.seed)
        made: dict[tuple[str, str], nn.Parameter] = {}
        self.layers: dict[str, dict[str, nn.Parameter]] = {layer.path: {} for layer in layers}
        """Each layer's factors. Layers that the host fuses share LoKr's right matrix and DoRA's magnitudes."""
        for layer in layers:
            for name, shape in factor_shapes(layer.shape, settings).items():
                key = (layer.module if name.startswith(("lokr_w2", MAGNITUDE)) else layer.path, name)
                if key not in made:
                    made[key] = nn.Parameter(_initial(name, shape, generator).to(device))
                self.layers[layer.path][name] = made[key]
        names = {factor: f"{path}.{name}" for path, factors in self.layers.items() for name, factor in factors.items()}
        self.parameters = {name: factor for factor, name in names.items()}

        self.lengths: dict[str, Lengths] = {}
        """Of a DoRA, by layer. They are measured when it is attached."""
        for paths in self._modules.values():
            if (magnitude := self.layers[paths[0]].get(MAGNITUDE)) is not None:
                self.lengths |= dict.fromkeys(paths, Lengths(torch.zeros_like(magnitude), torch.zeros_like(magnitude)))
        self._read: ReadWeight | None = None
        self._base_is_measured = False
        self._on = True

    @contextmanager
    def attached(self, net: nn.Module, read: ReadWeight | None = None) -> Iterator[None]:
        """Only a DoRA calls `read`. Without one, it takes the weights as the layers hold them."""
        with ExitStack() as stack:
            for path in self.layers:
                layer = net.get_submodule(path)
                scale = self.alpha / self.rank
                branched = as_forward(self._forward, layer.forward, self.layers[path], self.lengths.get(path), scale)
                stack.enter_context(patched(layer, forward=branched))
            stack.enter_context(patched(self, _read=read or (lambda path: dense_weight(net.get_submodule(path)))))
            self.refresh()
            yield

    def switched_off(self) -> AbstractContextManager[None]:
        """For the while, the layers compute what they do without it."""
        return patched(self, _on=False)

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        """To be called whenever the factors have changed. While it is not attached, that waits until it is."""
        if self.lengths and self._read:
            for paths in self._modules.values():
                parts = {path: self.layers[path] for path in paths}
                lengths = self.lengths[paths[0]]
                measure(lengths, parts, self.alpha / self.rank, self._read, base=not self._base_is_measured)
            self._base_is_measured = True

    def _forward(
        self,
        base: Callable[..., Tensor],
        factors: Factors,
        lengths: Lengths | None,
        scale: float,
        x: Tensor,
        *more: Any,
    ) -> Tensor:
        """The base goes last, where checkpointing can stop short of it."""
        if not self._on:
            return base(x, *more)
        kind, grown = self.kind, x
        if lengths:  # The gains go into `down`, so that backward keeps `x` alone and not `grown` too.
            growth = lengths.growth(factors[MAGNITUDE])
            kind, factors = "lora", {"down": factors["down"] * (1 + growth), "up": factors["up"]}
            grown = torch.addcmul(x, x, growth.to(x.dtype))
        scaled = {**factors, SCALED[kind]: factors[SCALED[kind]] * scale}
        cast = {name: factor.to(x.dtype) for name, factor in scaled.items()}
        if self.kind == "lora" and can_add_in_place(x):
            return with_lora(lambda x: base(x, *more), x, cast["down"], cast["up"])
        update = multiply(kind, cast, x)
        result = base(grown, *more)
        return result + update.to(result.dtype)

    def export(self) -> dict[str, Tensor]:
        """As the host's LoRA loader reads it. Later steps don't change it."""
        tensors: dict[str, Tensor] = {}
        for module, paths in self._modules.items():
            parts = [{name: f.detach().to("cpu", copy=True) for name, f in self.layers[path].items()} for path in paths]
            factors = fuse(parts)
            if lengths := self.lengths.get(paths[0]):
                factors[MAGNITUDE] = lengths.for_file(self.layers[paths[0]][MAGNITUDE].detach()).cpu()
            if stored_rank := rank_of(factors):
                factors["alpha"] = torch.tensor(self.alpha * stored_rank / self.rank)
            else:  # The host ignores the alpha of a LoKr of two whole matrices.
                factors["lokr_w1"] = factors["lokr_w1"] * (self.alpha / self.rank)
                factors["alpha"] = torch.tensor(float(self.rank))
            tensors |= {f"lora_unet_{module}.{_FILE_NAMES.get(name, name)}": value for name, value in factors.items()}
        return tensors


def factor_shapes(layer: tuple[int, int], settings: TrainSettings) -> dict[str, tuple[int, int]]:
    """Names, shapes and order are those of PEFT and LyCORIS. Stored runs depend on all three."""
    assert settings.rank
    (outputs, inputs), rank = layer, settings.rank
    if settings.adapter == "lora":
        return {"down": (rank, inputs), "up": (outputs, rank)}
    if settings.adapter == "dora":
        return {"down": (rank, inputs), "up": (outputs, rank), MAGNITUDE: (1, inputs)}
    if settings.adapter == "loha":
        pair = {"a": (outputs, rank), "b": (rank, inputs)}
        return {f"hada_w{product}_{side}": shape for product in (1, 2) for side, shape in pair.items()}
    left = _left_side(outputs, settings.lokr_factor), _left_side(inputs, settings.lokr_factor)
    rows, columns = outputs // left[0], inputs // left[1]
    if 2 * rank >= max(rows, columns):
        return {"lokr_w1": left, "lokr_w2": (rows, columns)}
    return {"lokr_w1": left, "lokr_w2_a": (rows, rank), "lokr_w2_b": (rank, columns)}


def _left_side(size: int, most: int) -> int:
    """`most` if it divides `size`, or else the largest divisor up to it and to the square root."""
    if most and size % most == 0:
        return most
    return max(side for side in range(1, min(most or size, math.isqrt(size)) + 1) if size % side == 0)


def _initial(name: str, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """LoKr's left matrix and LoHa's first product have entries of variance 1, so all kinds take a LoRA's rate."""
    if name in _ZERO:
        return torch.zeros(shape)
    bound = {"lokr_w1": 3**0.5, "hada_w1_b": 3**0.5, "hada_w1_a": (3 / shape[1]) ** 0.5}.get(name, shape[1] ** -0.5)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
