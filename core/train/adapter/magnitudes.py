"""DoRA: each column of the changed weight W + D is scaled to a trained length.

Columns, because ComfyUI divides rows by the lengths of W alone, where LyCORIS and PEFT take those of W + D.
Scaling a column is scaling an input, so the layer runs as it is, however its weight is stored.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...weights.factors import Factors

MAGNITUDE = "magnitude"
"""What is trained is a length less the base's, so that it starts at zero and weight decay leads back to the base."""

ReadWeight = Callable[[str], Tensor]
"""From a layer's path, its dense weight on any device, with the LoRAs that are merged below it."""

_EPSILON = torch.finfo(torch.float32).eps
"""ComfyUI adds it to the lengths."""


class Lengths(NamedTuple):
    """Of a module's columns, [1, inputs]. A column runs through all the layers that the host fuses."""

    base: Tensor
    changed: Tensor
    """Backward takes them as constants, as the paper and PEFT do, and so needs no weight."""

    def growth(self, magnitude: Tensor) -> Tensor:
        """What each input is multiplied by, less 1: 16 bits would round a gain near 1 away."""
        return ((self.base - self.changed + magnitude) / (self.changed + _EPSILON))[0]

    def for_file(self, magnitude: Tensor) -> Tensor:
        return self.base + _EPSILON + magnitude

    def from_file(self, lengths: Tensor) -> Tensor:
        return lengths.to(self.base) - (self.base + _EPSILON)


def measure(lengths: Lengths, parts: Mapping[str, Factors], scale: float, read: ReadWeight, *, base: bool) -> None:
    """In place, with one weight at hand at a time. W + D is never formed. `base` has the lengths of W measured too."""
    squares, added = torch.zeros_like(lengths.base), torch.zeros_like(lengths.base)
    for path, factors in parts.items():
        weight, down, up = read(path).to(squares.device), factors["down"], factors["up"] * scale
        if base:
            squares += torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square()
        # For a column w of W and d of D, |w + d|² - |w|² = (2w + d)·d, which needs only products of the rank's size.
        added += ((2 * (up.T.to(weight.dtype) @ weight).float() + up.T @ up @ down) * down).sum(dim=0)
    if base:
        lengths.base.copy_(squares.sqrt())
    changed = (lengths.base.square() + added).clamp_min(0).sqrt()
    lengths.changed.copy_(torch.where(added == 0, lengths.base, changed))
