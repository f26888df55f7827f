"""How much memory a training step needs, from a forward pass that counts what it would save and keeps none."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from .....core.accel.recompute import input_bytes
from ..formats import is_plain
from .tape import Tape


@dataclass(frozen=True)
class Activations:
    """In bytes."""

    between_blocks: int
    block_inputs: int
    blocks: dict[nn.Module, int]
    first_inputs: int
    """Of the first block in each call, by which all the others scale."""

    def peak(self, checkpointing: bool) -> int:
        """A block's gradients and temporaries are given as much again as it saves."""
        largest = max(self.blocks.values(), default=0)
        kept = self.block_inputs + largest if checkpointing else sum(self.blocks.values())
        return self.between_blocks + kept + largest


def measure(
    tape: Tape, net: nn.Module, blocks: Sequence[nn.Module], forwards: Sequence[Callable[[], Any]]
) -> Activations:
    """`forwards` are the calls of one batch."""
    weights = [tensor.untyped_storage() for tensor in (*net.parameters(), *net.buffers()) if is_plain(tensor)]
    counted = weakref.WeakSet(weights)
    inputs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    sizes: Counter[object] = Counter()
    inside: list[object] = [None]
    firsts: list[int | None] = []

    def count(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in counted and not tape.refetch(tensor):
            counted.add(storage)
            sizes[inside[-1]] += storage.nbytes()

    def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
        if firsts[-1] is None:
            firsts[-1] = input_bytes((args, kwargs))
        inside.append(block)
        for tensor in filter(is_plain, tree_leaves((args, kwargs))):
            # A stream that blocks overwrite is kept once for each of them.
            version = 0 if tensor.is_inference() else tensor._version
            if inputs.get(storage := tensor.untyped_storage()) != version:
                inputs[storage] = version
                sizes["inputs"] += storage.nbytes()

    def leave(*_: Any) -> None:
        inside.pop()

    def one_pass() -> None:
        sizes.clear()
        del inside[1:]
        firsts.clear()
        for forward in forwards:
            firsts.append(None)
            forward()

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(leave))
        stack.enter_context(saved_tensors_hooks(count, lambda nothing: nothing))
        tape.run(one_pass)
    saved = {block: sizes[block] for block in blocks}
    return Activations(sizes[None], sizes["inputs"], saved, max(1, sum(filter(None, firsts))))
