"""Where a network's parameters lie in a file that names them differently."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class WeightSlice:
    """One of `parts` equal row ranges of the file's tensor `key`."""

    key: str
    part: int = 0
    parts: int = 1
    swapped: bool = False
    """The two halves of the rows change places."""

    def rows(self, tensor: Tensor) -> Tensor:
        if self.swapped:
            return tensor.roll(len(tensor) // 2, dims=0)
        return tensor.chunk(self.parts)[self.part].clone() if self.parts > 1 else tensor


Naming = Callable[[str], WeightSlice]
"""From a key of the network's state dict."""

Rules = Sequence[tuple[str, str]]


def rename(key: str, rules: Rules) -> str:
    """Apply each regular expression in turn."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def renamed(rules: Rules) -> Naming:
    return lambda key: WeightSlice(rename(key, rules))
