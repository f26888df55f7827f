"""Putting a LoRA's updates to use: beside a layer's weight, or as a dense matrix to merge into a file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .factors import SCALED, Factors, multiply
from .lora import Update
from .naming import WeightSlice
from .quantized import QuantizedLinear


@contextmanager
def applied(net: nn.Module, updates: Sequence[Update], dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Add the updates to their layers' outputs. Unlike a merge this is undone exactly, and works on 8-bit weights.

    The layers change class for the while. A hook would do, but a compiled graph does not notice hooks come and go.
    """
    by_layer: dict[str, list[Update]] = defaultdict(list)
    with torch.inference_mode(False):
        for update in _combined(updates):
            moved = {name: f.to(device, dtype, copy=f.is_inference()) for name, f in update.factors.items()}
            by_layer[update.layer].append(replace(update, factors=moved))
    with ExitStack() as undo:
        for path, own in by_layer.items():
            layer = net.get_submodule(path)
            undo.callback(_restore, layer, type(layer), vars(layer).get("changes"))
            vars(layer)["changes"] = [_Change(u.kind, u.factors, replace(u.source, key="")) for u in own]
            layer.__class__ = _UpdatedQuantized if isinstance(layer, QuantizedLinear) else _Updated
        yield


def _restore(layer: nn.Module, kind: type[nn.Module], changes: object) -> None:
    layer.__class__ = kind
    vars(layer).pop("changes", None)
    if changes:
        vars(layer)["changes"] = changes


class _Change(NamedTuple):
    """An update without its names, on which a compiled graph would otherwise depend."""

    kind: str
    factors: Factors
    source: WeightSlice


class _Updated(nn.Linear):
    changes: list[_Change]

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        for kind, factors, source in self.changes:
            change = multiply(kind, factors, x.to(factors[SCALED[kind]].dtype))
            if source.parts > 1 or source.swapped:
                change = source.rows(change.movedim(-1, 0)).movedim(0, -1)
            output = output + change
        return output


class _UpdatedQuantized(_Updated, QuantizedLinear):
    pass


def _combined(updates: Sequence[Update]) -> Iterator[Update]:
    """The plain LoRAs of one layer become one."""
    plain: dict[str, list[Update]] = defaultdict(list)
    for update in updates:
        if update.kind == "lora":
            plain[update.layer].append(update)
        else:
            yield update
    for group in plain.values():
        down, up = ([update.factors[name] for update in group] for name in ("down", "up"))
        yield replace(group[0], factors={"down": torch.cat(down), "up": torch.cat(up, dim=1)})


def weight_change(update: Update, in_features: int) -> Tensor:
    return update.source.rows(multiply(update.kind, update.factors, torch.eye(in_features)).T)
