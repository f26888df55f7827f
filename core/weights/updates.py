"""A LoRA's change to one parameter, and what several changes in a row make of it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .factors import Factors, kind_of, product
from .naming import WeightSlice

ROWS, COLUMNS = 0, 1
_EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True, eq=False)
class Magnitude:
    """The lengths that a DoRA gives to a weight's rows or columns. The layers of a fused module share one."""

    lengths: Tensor
    axis: int
    strength: float
    """Blends the weight that the DoRA meets with the one that it makes."""
    by_base_norm: bool = False
    """Divide by the lengths that the weight had before the factors were added, as ComfyUI does for rows."""


@dataclass(frozen=True)
class Update:
    """A change to one parameter of one layer."""

    role: str
    layer: str
    kind: str
    """A key of `factors.TITLES`."""
    factors: Factors
    """With alpha multiplied in, and the strength too unless this is a DoRA."""
    source: WeightSlice
    """Which of the product's rows are this layer's, where the factors are not cut to them."""
    parameter: str = "weight"
    magnitude: Magnitude | None = None

    @property
    def key(self) -> str:
        """In the network's state dict."""
        return f"{self.layer}.{self.parameter}"

    @property
    def factoring(self) -> str:
        """The kind, or for a DoRA the kind of its factors."""
        return kind_of(self.factors) or self.kind

    def change(self, device: torch.device) -> Tensor:
        """The factors' product, as a matrix."""
        factors = {name: factor.to(device) for name, factor in self.factors.items()}
        return self.source.rows(product(self.factoring, factors))


class Gains(NamedTuple):
    """A DoRA, once the weight that it meets is known: it makes `weight * kept + change * added`."""

    axis: int
    kept: Tensor
    added: Tensor


Step = tuple[Update, Gains | None]


def steps_of(updates: Sequence[Update], read: Callable[[str], Tensor]) -> dict[str, list[Step]]:
    """Each parameter's updates in their order. `read` gives a base weight in fp32, and only a DoRA asks for one."""
    modules: dict[Magnitude, list[Update]] = defaultdict(list)
    for update in updates:
        if update.magnitude:
            modules[update.magnitude].append(update)
    steps: dict[str, list[Step]] = defaultdict(list)
    for update in updates:
        if update.magnitude is None:
            steps[update.key].append((update, None))
        elif members := modules.pop(update.magnitude, None):
            weights = [merged(read(member.key), steps[member.key]).flatten(1) for member in members]
            for member, gains in zip(members, _gains(update.magnitude, members, weights), strict=True):
                steps[member.key].append((member, gains))
    return dict(steps)


def _gains(magnitude: Magnitude, members: Sequence[Update], weights: Sequence[Tensor]) -> list[Gains]:
    device = weights[0].device
    axis = magnitude.axis
    strength = magnitude.strength
    if not magnitude.by_base_norm:
        weights = [weight + member.change(device) for member, weight in zip(members, weights, strict=True)]
    lengths = magnitude.lengths.to(device)
    if axis == COLUMNS:  # A column of a fused module runs through all its layers.
        ratios = [lengths / (torch.cat(list(weights)).norm(dim=0) + _EPSILON)] * len(members)
    else:
        pairs = zip(members, weights, strict=True)
        ratios = [member.source.rows(lengths) / (weight.norm(dim=1) + _EPSILON) for member, weight in pairs]
    return [Gains(axis, 1 + strength * (ratio - 1), strength * ratio) for ratio in ratios]


def merged(parameter: Tensor, steps: Sequence[Step]) -> Tensor:
    """A new tensor if there is any step."""
    matrix = parameter.reshape(len(parameter), -1)
    for update, gains in steps:
        change = update.change(matrix.device)
        if gains is None:
            matrix = matrix + change
        else:
            across = 1 - gains.axis
            matrix = matrix * gains.kept.unsqueeze(across) + change * gains.added.unsqueeze(across)
    return matrix.view(parameter.shape)
