"""Saving tensors for backward in code that overwrites them.

Version counters tell which ones were overwritten. The pass is then repeated, and those are copied from then on.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .frozen import Fetch


class OverwrittenError(RuntimeError):
    """A saved tensor changed after the pass that could have been repeated."""


@dataclass(eq=False)
class Saved:
    """What autograd holds in place of a tensor. Nothing else refers to it strongly, so it goes once it is used."""

    tensor: Tensor | None = None
    version: int = 0
    fetch: Fetch | None = None
    """For a weight, which is not kept."""
    recompute: Callable[[], None] | None = None
    """Fills in this and the rest of its block."""

    @property
    def overwritten(self) -> bool:
        return self.tensor is not None and self.tensor._version != self.version


class Observer(Protocol):
    def saved(self, saved: Saved, tensor: Tensor) -> None:
        """In the forward pass, and again when a block is recomputed."""

    def used(self, saved: Saved, tensor: Tensor) -> None: ...


class Saver:
    """For one stretch of code. It knows a tensor by its place in the order of saving."""

    def __init__(self, refetch: Callable[[Tensor], Fetch | None]) -> None:
        self._refetch = refetch
        self._copied: set[int] = set()
        self._pass: list[weakref.ref[Saved]] = []

    def __len__(self) -> int:
        """Of this pass so far."""
        return len(self._pass)

    def begin(self) -> None:
        self._pass = []

    def again(self) -> "Saver":
        """For a further call of the same code in one pass. The two share what they learn."""
        twin = copy.copy(self)
        twin.begin()
        return twin

    def save(self, tensor: Tensor, saved: Saved) -> Saved:
        saved.fetch = self._refetch(tensor)
        if not saved.fetch:
            saved.tensor = tensor.detach().clone() if len(self) in self._copied else tensor.detach()
            saved.version = saved.tensor._version
        self._pass.append(weakref.ref(saved))
        return saved

    def must_repeat(self) -> bool:
        overwritten = {place for place, held in enumerate(self._pass) if (saved := held()) and saved.overwritten}
        self._copied |= overwritten
        return bool(overwritten)


def restored(saved: Saved) -> Tensor:
    if saved.tensor is None and not saved.fetch:
        assert saved.recompute
        saved.recompute()
    if saved.fetch:
        return saved.fetch()
    if saved.overwritten:
        raise OverwrittenError("a tensor that backward needs was overwritten after the forward pass")
    assert saved.tensor is not None
    return saved.tensor
