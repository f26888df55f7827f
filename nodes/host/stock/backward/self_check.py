"""Watching one small training step for the ways in which inference code gives wrong gradients in silence.

Differences of the loss would not do: in 16 bits a small step is rounded away, and a cut path hardly shows in them.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .....core.errors import brief
from .....core.patching import patched
from .....core.timing import FastPath
from ..formats import quantization
from ..structure import linear_layers
from .frozen import assumed_output, is_frozen
from .saving import Saved
from .tape import Tape

_SAMPLED_VALUES = 4096
_RECOMPUTED_WITHIN = 0.02
"""A GPU's 16-bit kernels need not round the same way twice."""
_ASSUMED_WITHIN = 0.35
"""Rounding a layer's input to 4 bits causes up to 0.2. Any other weight causes about 1.4."""
_COMPILED_WITHIN = 0.1
"""Fused kernels round 16 bits in other places."""
_LEAST_EFFECT = 1e-3
_FP16_LOSS_SCALE = 2.0**10


@dataclass
class WrongGradientError(Exception):
    layer: str
    cause: str


@dataclass(frozen=True)
class Checked:
    tensors: int
    layers: int
    idle_factors: int
    """Of the adapter: they have no effect on the output, as on the text stream of a last block."""


def check_step(tape: Tape, net: nn.Module, factors: Sequence[Tensor], error: Callable[[], Tensor]) -> Checked:
    """`error` gives the same prediction error at each call."""
    audit = _Audit()
    flow = _Flow(net)
    with audit.following(net), flow.watching(), patched(tape, observer=audit):
        loss = error().square().mean()
        if not loss.isfinite():
            raise WrongGradientError("its output", "it holds NaN or infinite values before any training")
        gradients: Sequence[Tensor | None] = [None] * len(factors)
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss * (_FP16_LOSS_SCALE if flow.fp16 else 1), factors, allow_unused=True)
    flow.require_assumed_weights()
    flow.require_no_cut(error)
    if not any(gradient is not None for gradient in gradients):
        raise WrongGradientError("every layer", "the loss does not depend on the LoRA")
    return Checked(audit.compared, len(flow.reached), sum(gradient is None for gradient in gradients))


def check_compiled(path: FastPath, factors: Sequence[Tensor], error: Callable[[], Tensor]) -> None:
    """Turns the compiled blocks off unless they give the gradient of the eager ones, which has been checked."""

    def gradient() -> Tensor:
        loss = error().square().mean() * _FP16_LOSS_SCALE
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, factors, materialize_grads=True)])

    with path.suspended():
        expected = gradient()
    try:
        distance = _distance(gradient(), expected)
    except RuntimeError as failure:
        if path.on:
            path.turn_off(f"it failed ({brief(failure)}), so the blocks ran eagerly")
    else:
        if path.on and not distance <= _COMPILED_WITHIN:
            path.turn_off(f"its gradient differed by {distance:.0%} from that of the eager blocks")
    path.failed_in_pass = False


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30))


class _Audit:
    """Backward must be given the values that forward saved. Version counters miss writes through a raw pointer."""

    def __init__(self) -> None:
        self.compared = 0
        self._running = ["the network"]
        self._records: weakref.WeakKeyDictionary[Saved, tuple[str, Tensor]] = weakref.WeakKeyDictionary()

    @contextmanager
    def following(self, net: nn.Module) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        with ExitStack() as stack:
            for path, module in list(net.named_modules())[1:]:
                stack.enter_context(module.register_forward_pre_hook(lambda *_, path=path: self._running.append(path)))
                stack.enter_context(module.register_forward_hook(leave))
            yield

    def saved(self, saved: Saved, tensor: Tensor) -> None:
        if not tensor.is_floating_point():
            return
        sample = self._sample(tensor)
        layer, first = self._records.get(saved, (self._running[-1], sample))
        # Attention kernels also save padding that they never wrote, but no gradient flows to that.
        if tensor.requires_grad and _distance(sample, first) > _RECOMPUTED_WITHIN:
            raise WrongGradientError(layer, "it gives other values when its block is recomputed")
        self._records[saved] = layer, sample

    def used(self, saved: Saved, tensor: Tensor) -> None:
        if saved in self._records:
            layer, sample = self._records[saved]
            self.compared += 1
            if not torch.equal(self._sample(tensor), sample):
                raise WrongGradientError(layer, "a tensor or weight that it saved for backward was overwritten")

    @staticmethod
    def _sample(tensor: Tensor) -> Tensor:
        values = tensor.detach().flatten()
        return values[:: len(values) // _SAMPLED_VALUES | 1].float().nan_to_num(0, 0, 0)


class _Flow:
    """The gradient must reach every linear layer's output that the loss depends on, through the right weights."""

    def __init__(self, net: nn.Module) -> None:
        self._layers = dict(linear_layers(net))
        self.reached: dict[str, Tensor] = {}
        """For each layer after the first adapted one: which of its outputs got a gradient."""
        self._inputs: dict[object, tuple[str, Tensor]] = {}
        """One for each way of storing a weight."""
        self.fp16 = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, layer in self._layers.items():
                stack.enter_context(layer.register_forward_hook(partial(self._after, path)))
            yield

    def _after(self, path: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        if not output.requires_grad:
            return
        self.fp16 |= output.dtype == torch.float16
        reached = self.reached.setdefault(path, output.new_zeros(output.shape[-1], dtype=torch.bool))

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                reached.logical_or_((gradient != 0).reshape(-1, len(reached)).any(dim=0))

        output.register_hook(note)
        if args and is_frozen(layer):
            way = quantization(layer), layer.weight.device, bool(layer.weight_function)
            if way not in self._inputs:
                self._inputs[way] = path, args[0].detach().clone()

    @torch.no_grad()
    def require_assumed_weights(self) -> None:
        for path, x in self._inputs.values():
            layer = self._layers[path]
            # The class's forward is without any LoRA that runs beside the layer.
            if _distance(type(layer).forward(layer, x.clone()), assumed_output(layer, x)) > _ASSUMED_WITHIN:
                raise WrongGradientError(path, "backward is given another weight than forward used")

    @torch.no_grad()
    def require_no_cut(self, error: Callable[[], Tensor]) -> None:
        """Outputs without a gradient are disturbed. If the result moves, a kernel has dropped their gradient."""
        unreached = {path: columns for path in self.reached if (columns := self._unreached(path)).any()}
        if not unreached:
            return
        undisturbed = error()

        def effect(paths: Sequence[str]) -> float:
            with ExitStack() as stack:
                for path in paths:
                    stack.enter_context(self._layers[path].register_forward_hook(partial(_disturb, unreached[path])))
                return _distance(error(), undisturbed)

        suspects = list(unreached)
        if (found := effect(suspects)) < _LEAST_EFFECT or found < 4 * effect([]):
            return
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = max(halves, key=effect)
        raise WrongGradientError(suspects[0], "no gradient reaches it, as a kernel after it has no backward")

    def _unreached(self, path: str) -> Tensor:
        """By whole parts of a fused layer, such as its queries, keys and values."""
        parts = self.reached[path].split(self._layers[path].in_features)
        return torch.cat([part.any().logical_not().expand(len(part)) for part in parts])


def _disturb(columns: Tensor, layer: Any, args: Any, output: Tensor) -> Tensor:
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return torch.where(columns, output + noise * output.float().square().mean().sqrt().to(output), output)
