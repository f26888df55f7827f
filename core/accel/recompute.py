"""Selective recomputation: what each block keeps for the backward pass, given the memory that a bucket leaves.

The first pass keeps only the blocks' inputs, and counts what more would cost. Those costs grow with the inputs, so
one count serves every bucket. Whatever is kept, the gradients are the same.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import is_out_of_memory
from ..report import Report
from ..timing import FastPath, give_up_one
from .kept_outputs import Keep, KeptOutputs

_USED = 0.9
"""Of the room. The allocator leaves gaps."""
_LEAST_SHARE = 1 / 4
"""Running out of memory halves a bucket's share of the room. Below this it gets none."""
_NEARLY_FULL = 2**28
_WORDS = {
    Keep.EVERYTHING: "keep everything",
    Keep.PRODUCTS: "keep attention's and the products' outputs",
    Keep.ATTENTION: "keep attention's outputs",
    Keep.INPUTS: "are recomputed whole",
}


@dataclass(frozen=True)
class Room:
    """In bytes, given `input_bytes` of a pass's first block."""

    spare: Callable[[int], int]
    """What the pass may take beyond what it needs with every block recomputed whole."""
    everything: Callable[[nn.Module, int], int] | None
    """What a block holds if it keeps everything. None if none may."""


def input_bytes(arguments: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))


@dataclass
class _Count:
    first_input: int
    calls: list[tuple[nn.Module, KeptOutputs]] = field(default_factory=list)

    def costs(self, first_input: int) -> dict[Keep, Counter[nn.Module]]:
        """Of each level, beyond the one before."""
        costs = {Keep.ATTENTION: Counter[nn.Module](), Keep.PRODUCTS: Counter[nn.Module]()}
        for block, outputs in self.calls:
            for kind, size in outputs.recomputed:
                if kind:
                    costs[kind][block] += size * first_input // self.first_input
        return costs

    def limits(self) -> dict[nn.Module, int]:
        """Of the blocks that were recomputed, in their order."""
        return {block: len(outputs.recomputed) for block, outputs in self.calls if outputs.recomputed}


class Recomputation:
    """Lasts for a run."""

    def __init__(self, device: torch.device, report: Report, others: Sequence[FastPath], *, selective: bool) -> None:
        """`others` are the network's other fast paths. Unless `selective`, every block is recomputed whole."""
        self._device = device
        self._report = report
        self._others = others
        how = "recomputed blocks skip attention and products as far as their outputs fit (exact)"
        self._keeping = FastPath("kept outputs", how, report) if selective else None
        self._counts: dict[object, _Count] = {}
        self._shares: dict[str, float] = {}
        self._described: dict[str, str] = {}
        self._bucket = ""
        self._room: Room | None = None
        self._counting: _Count | None = None
        self._plan: dict[nn.Module, tuple[Keep, int]] | None = {}
        """Each block's level, and its `KeptOutputs` limit. None until the first block of a pass shows its size."""

    @property
    def fast_paths(self) -> list[FastPath]:
        """Catching operations costs Python time, which a card that waits for the CPU does not win back."""
        return [*self._others, *([self._keeping] if self._keeping else [])]

    def begin(self, bucket: str, room: Callable[[], Room]) -> None:
        """Before each call of the network that will go backward."""
        if not self._keeping:
            return
        if bucket != self._bucket:
            self._release_cache()
        self._bucket, self._room = bucket, room()
        self._counting = self._plan = None

    def for_call(self, block: nn.Module, arguments: Any) -> tuple[Keep, KeptOutputs | None]:
        if self._plan is None:
            self._plan = self._planned(input_bytes(arguments))
        if self._counting:
            self._counting.calls.append((block, outputs := KeptOutputs(Keep.INPUTS)))
            return Keep.INPUTS, outputs
        keep, limit = self._plan.get(block, (Keep.INPUTS, 0))
        return keep, KeptOutputs(keep, limit) if Keep.INPUTS < keep < Keep.EVERYTHING else None

    def recover(self, error: RuntimeError) -> bool:
        """After a pass has failed: gives up what may have caused it. False if nothing is left to give up."""
        self._counts = {key: count for key, count in self._counts.items() if count is not self._counting}
        if not is_out_of_memory(error):
            return give_up_one(self.fast_paths, error)
        if not any(keep for keep, _ in (self._plan or {}).values()):
            return False
        share = self._shares.get(self._bucket, 1.0) / 2
        self._shares[self._bucket] = share if share >= _LEAST_SHARE else 0.0
        self._report.note(f"A step on {self._bucket} ran out of memory, and was taken again with less kept.")
        return True

    def _planned(self, first_input: int) -> dict[nn.Module, tuple[Keep, int]]:
        assert self._room and self._keeping
        variant = tuple(path.on for path in self._others)
        count = self._counts.get(variant)
        if not count or not any(outputs.recomputed for _, outputs in count.calls):
            self._counts[variant] = self._counting = _Count(max(1, first_input))
            return {}
        room = int(max(0, self._room.spare(first_input)) * _USED * self._shares.get(self._bucket, 1.0))
        limits, everything = count.limits(), self._room.everything
        costs = count.costs(first_input) if self._keeping.on else {}
        if everything:
            below = sum(costs.values(), Counter[nn.Module]())
            costs[Keep.EVERYTHING] = Counter({block: everything(block, first_input) - below[block] for block in limits})
        plan = fill(list(limits), costs, room)
        levels = Counter(plan.values())
        self._keeping.idle = not (levels[Keep.ATTENTION] or levels[Keep.PRODUCTS])
        self._describe(levels)
        return {block: (keep, limits[block]) for block, keep in plan.items()}

    def _describe(self, levels: Counter[Keep]) -> None:
        self._described[self._bucket] = ", ".join(f"{levels[keep]} {_WORDS[keep]}" for keep in _WORDS if levels[keep])
        buckets: dict[str, list[str]] = {}
        for bucket, words in self._described.items():
            buckets.setdefault(words, []).append(bucket)
        lines = [f"on {', '.join(names)}, {words}" for words, names in buckets.items()]
        self._report.engaged["selective recompute"] = f"of {levels.total()} blocks, {'; '.join(lines)} (exact)"

    def _release_cache(self) -> None:
        """Windows spills into RAM instead of refusing, so the allocator would never drop another bucket's blocks."""
        if self._device.type == "cuda" and torch.cuda.mem_get_info(self._device)[0] < _NEARLY_FULL:
            torch.cuda.empty_cache()


def fill(blocks: Sequence[nn.Module], costs: dict[Keep, Counter[nn.Module]], room: int) -> dict[nn.Module, Keep]:
    """Level by level, and from the last block, whose memory the backward pass frees first."""
    levels = dict.fromkeys(blocks, Keep.INPUTS)
    for keep, cost in costs.items():
        for block in reversed(blocks):
            if cost[block] > room:
                return levels
            room -= max(0, cost[block])
            if cost[block] or keep == Keep.EVERYTHING:
                levels[block] = keep
    return levels


def bucket_name(rows: int, frames: int, height: int, width: int) -> str:
    return f"{width}x{height}" + f"x{frames}" * (frames > 1) + f" in batches of {rows}" * (rows > 1)
