"""Putting LoRAs' updates to use on a loaded network, in a way that is undone exactly."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .factors import SCALED, Factors, multiply
from .naming import WeightSlice
from .quantized import QuantizedLinear, dense_weight
from .updates import COLUMNS, ROWS, Step, Update, merged, steps_of


@contextmanager
def applied(net: nn.Module, updates: Sequence[Update], dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """A linear layer's updates are added to its output, which unlike a merge works on 8-bit weights.

    The layers change class for the while. A hook would do, but a compiled graph does not notice hooks come and go.
    Biases, norms, tables and convolutions, which are never quantized here, are swapped for merged copies.
    """

    def read(key: str) -> Tensor:
        return dense_weight(net.get_submodule(key.removesuffix(".weight"))).to(device).float()

    with ExitStack() as undo:
        with torch.inference_mode(False), torch.no_grad():
            for key, steps in steps_of(updates, read).items():
                path, _, name = key.rpartition(".")
                layer = net.get_submodule(path)
                if isinstance(layer, nn.Linear) and name == "weight":
                    undo.callback(_restore, layer, type(layer), vars(layer).get("changes"))
                    vars(layer)["changes"] = _changes(steps, dtype, device)
                    layer.__class__ = _UpdatedQuantized if isinstance(layer, QuantizedLinear) else _Updated
                else:
                    base = layer.get_parameter(name)
                    undo.callback(setattr, layer, name, base)
                    value = merged(base.to(device, torch.float32), steps).to(base)
                    value = value.pin_memory() if device.type == "cuda" and base.is_pinned() else value
                    setattr(layer, name, nn.Parameter(value, requires_grad=False))
        yield


def _restore(layer: nn.Module, kind: type[nn.Module], changes: object) -> None:
    layer.__class__ = kind
    vars(layer).pop("changes", None)
    if changes:
        vars(layer)["changes"] = changes


class _Growth(NamedTuple):
    """What DoRAs multiply a matrix's rows and columns by, less 1: 16 bits would round a gain near 1 away."""

    rows: Tensor | None = None
    columns: Tensor | None = None

    def times(self, axis: int, gain: Tensor) -> "_Growth":
        so_far = self[axis]
        growth = (gain if so_far is None else gain * (1 + so_far)) - 1
        return self._replace(rows=growth) if axis == ROWS else self._replace(columns=growth)

    def to(self, dtype: torch.dtype) -> "_Growth":
        return _Growth(*(None if growth is None else growth.to(dtype) for growth in self))


class _Change(NamedTuple):
    """An update without its names, on which a compiled graph would otherwise depend."""

    kind: str
    factors: Factors
    source: WeightSlice
    growth: _Growth


class _Changes(NamedTuple):
    base: _Growth
    added: list[_Change]


def _changes(steps: Sequence[Step], dtype: torch.dtype, device: torch.device) -> _Changes:
    """A DoRA scales the base weight and every update before it. All low-rank pairs become one."""
    later = _Growth()
    added = []
    downs: list[Tensor] = []
    ups: list[Tensor] = []
    for update, gains in reversed(steps):
        growth = later.times(gains.axis, gains.added) if gains else later
        later = later.times(gains.axis, gains.kept) if gains else later
        if update.factoring == "lora":
            down, up = update.factors["down"].to(device), update.source.rows(update.factors["up"]).to(device)
            downs.insert(0, _grown(down, growth[COLUMNS]))
            ups.insert(0, _grown(up.T, growth[ROWS]).T)
        else:
            factors = {name: f.to(device, dtype, copy=f.is_inference()) for name, f in update.factors.items()}
            added.append(_Change(update.factoring, factors, replace(update.source, key=""), growth.to(dtype)))
    added.reverse()
    if downs:
        pair = {"down": torch.cat(downs).to(dtype), "up": torch.cat(ups, dim=1).to(dtype)}
        added.append(_Change("lora", pair, WeightSlice(""), _Growth()))
    return _Changes(later.to(dtype), added)


def _grown(values: Tensor, growth: Tensor | None) -> Tensor:
    return values if growth is None else torch.addcmul(values, values, growth)


class _Updated(nn.Linear):
    changes: _Changes

    def forward(self, x: Tensor) -> Tensor:
        base, added = self.changes
        output = super().forward(_grown(x, base.columns))
        if base.rows is not None:
            output = torch.addcmul(output, output if self.bias is None else output - self.bias, base.rows)
        for kind, factors, source, growth in added:
            change = multiply(kind, factors, _grown(x.to(factors[SCALED[kind]].dtype), growth.columns))
            if source.parts > 1 or source.swapped:
                change = source.rows(change.movedim(-1, 0)).movedim(0, -1)
            output = output + _grown(change, growth.rows)
        return output


class _UpdatedQuantized(_Updated, QuantizedLinear):
    pass
