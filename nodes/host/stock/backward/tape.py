"""Recording a forward pass for autograd, with a checkpoint for each block.

Torch's own checkpoint turns off autograd's test for overwritten tensors, and the host's blocks overwrite both
their inputs and what they have saved.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_unflatten

from .....core.accel.kept_outputs import Keep, KeptOutputs
from .....core.accel.recompute import Recomputation
from .....core.patching import patched
from .frozen import Fetch
from .saving import Observer, Saved, Saver, restored
from .thawing import Thawing, needs_thawing

T = TypeVar("T")

_SMALL = 1 / 8
"""Of a block's largest input."""


class Tape:
    """It lasts for a run, and keeps what it has learnt about the network's writes."""

    def __init__(self, device: torch.device, refetch: Callable[[Tensor], Fetch | None]) -> None:
        self.device = device
        self.refetch = refetch
        self.observer: Observer | None = None
        self.recomputation: Recomputation | None = None
        """What blocks keep. Without one, only their inputs."""
        self.mode: Callable[[], AbstractContextManager[Any]] = nullcontext
        """What the network's code runs under."""
        self.checkpointed: set[nn.Module] = set()
        """The blocks that have been recomputed."""
        self._outer = Saver(refetch)
        self._inner: dict[nn.Module, Saver] = {}
        self._held: dict[nn.Module, Saver] = {}
        """For what a recomputed block keeps."""
        self._between_blocks = False
        self._savers: list[Saver] = []
        """Of this pass's blocks. Each has its own, so that no tensor's place depends on what other blocks keep."""

    def run(self, forward: Callable[[], T]) -> T:
        """Under whatever saves tensors at the moment. `forward` may be called again."""
        try:
            with self.mode():
                return forward()
        except RuntimeError as error:
            if self.mode is Thawing or not needs_thawing(error):
                raise
        self.mode = Thawing
        return self.run(forward)

    def record(self, forward: Callable[[], Tensor]) -> Tensor:
        """`forward` may be called again."""

        def one_pass() -> Tensor | None:
            self._outer.begin()
            self._savers = []
            with patched(self, _between_blocks=True), saved_tensors_hooks(partial(self.keep, self._outer), self.unpack):
                result = forward()
            overwritten = [saver.must_repeat() for saver in (self._outer, *self._savers)]
            return None if any(overwritten) else result

        while (result := self.run(one_pass)) is None:
            pass
        return result

    @contextmanager
    def checkpoints(self, blocks: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for block in blocks:
                self._inner.setdefault(block, Saver(self.refetch))
                self._held.setdefault(block, Saver(self.refetch))
                stack.enter_context(patched(block, forward=partial(self._block, block, block.forward)))
            yield

    def keep(self, saver: Saver, tensor: Tensor, saved: Saved | None = None) -> Saved:
        return self.noted(saver.save(tensor, saved or Saved()), tensor)

    def noted(self, saved: Saved, tensor: Tensor) -> Saved:
        if self.observer:
            self.observer.saved(saved, tensor)
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        tensor = restored(saved)
        if self.observer:
            self.observer.used(saved, tensor)
        return tensor

    def _block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self._between_blocks and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        plan = self.recomputation
        keep, outputs = plan.for_call(block, (args, kwargs)) if plan else (Keep.INPUTS, None)
        with patched(self, _between_blocks=False):
            if keep < Keep.EVERYTHING:
                held = self._for_this_pass(self._held[block])
                return _BlockCall(self, block, forward, held, self._inner[block], outputs).first(args, kwargs)
            with saved_tensors_hooks(partial(self.keep, self._for_this_pass(self._inner[block])), self.unpack):
                return forward(*args, **kwargs)

    def _for_this_pass(self, saver: Saver) -> Saver:
        self._savers.append(saver := saver.again())
        return saver


class _Enough(BaseException):
    """Ends a recomputation. The host catches Exception here and there."""


class _BlockCall:
    """Keeps a block's inputs, and makes the rest again when backward asks for it."""

    def __init__(
        self,
        tape: Tape,
        block: nn.Module,
        forward: Callable[..., Any],
        held: Saver,
        saver: Saver,
        outputs: KeptOutputs | None,
    ) -> None:
        self._tape = tape
        self._block = block
        self._forward = forward
        self._keep = partial(tape.keep, held)
        self._saver = saver
        self._recording = outputs.recording if outputs else nullcontext
        self._replaying = outputs.replaying if outputs else nullcontext
        kind = tape.device.type
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._dropped: list[tuple[weakref.ref[Saved], torch.Size]] = []

    def first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Flattening copies the option dictionaries, which the host goes on changing.
        leaves, self._layout = tree_flatten((args, kwargs))
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_inference()}
        self._inputs = {key: (self._keep(tensor), tensor.requires_grad) for key, tensor in tensors.items()}
        self._leaves = [(id(leaf), None if id(leaf) in tensors else leaf) for leaf in leaves]
        versions = {key: tensor._version for key, tensor in tensors.items()}
        small = _SMALL * max((tensor.nbytes for tensor in tensors.values()), default=0)
        tail: list[tuple[Saved, Tensor, int]] = []

        def drop(tensor: Tensor) -> Saved:
            saved = Saved(recompute=self._recompute)
            self._dropped.append((weakref.ref(saved), tensor.shape))
            if tensor.untyped_storage().nbytes() < small:
                tail.append((saved, tensor.detach(), tensor._version))
            else:
                tail.clear()
            return self._tape.noted(saved, tensor)

        with saved_tensors_hooks(drop, self._tape.unpack), self._recording():
            result = self._forward(*args, **kwargs)
        self._written = {key for key, tensor in tensors.items() if tensor._version != versions[key]}
        # With the last gates and factors kept, the recomputation stops short of the block's last product.
        while tail:
            saved, tensor, version = tail.pop()
            if tensor._version != version:
                break
            self._keep(tensor, saved).recompute = None
            self._dropped.pop()
        tail.clear()
        return result

    def _recompute(self) -> None:
        self._tape.checkpointed.add(self._block)
        while True:
            self._saver.begin()
            with torch.enable_grad(), self._autocast(), self._tape.mode():
                args, kwargs = self._arguments()
                with saved_tensors_hooks(self._fill, lambda nothing: nothing), suppress(_Enough), self._replaying():
                    self._forward(*args, **kwargs)
                    raise RuntimeError("a block saved fewer tensors when it was recomputed")
            if not self._saver.must_repeat():
                return

    def _arguments(self) -> Any:
        tensors = {}
        for key, (saved, tracked) in self._inputs.items():
            tensor = self._tape.unpack(saved).detach().requires_grad_(tracked)
            tensors[key] = tensor.clone() if key in self._written else tensor
        return tree_unflatten([tensors.get(key, leaf) for key, leaf in self._leaves], self._layout)

    def _fill(self, tensor: Tensor) -> None:
        held, shape = self._dropped[len(self._saver)]
        if tensor.shape != shape:
            raise RuntimeError("a block saved other tensors when it was recomputed")
        saved = held() or Saved()
        self._tape.noted(self._saver.save(tensor, saved), tensor)
        if len(self._saver) == len(self._dropped):
            raise _Enough
