"""Checks on single operations, at the shapes that the real models give them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.gdn import merged, reference
from ...kernels.gdn.launch import TritonScan
from ...kernels.gdn.scan import TOLERANCE as GDN_TOLERANCE
from ...kernels.gdn.types import Chunk, Scanned, State
from ..accel import attention
from ..report import Report
from ..settings.train import TrainSettings
from ..train.adapter import adapter as adapters
from ..train.adapter.layers import Layer
from ..train.optimizers import can_skip_on_device, make_optimizer, step_unless
from . import models
from .bench import Bench, CannotRunError, FaultError, Work

_ATTENTION_ERROR = 0.02
"""In 16 bits. bf16 alone rounds a value by up to 0.4%."""
_SAGE_ERROR = 0.1
"""It rounds queries and keys to 8 bits."""
_RANK = 16
_RATE, _DECAY = 0.01, 0.1
_OPTIMIZER_STEPS = 3
_OPTIMIZER_ERROR = 1e-3

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attention_backend(backend: str, bench: Bench) -> None:
    """Forward and, where it has one, backward. The plain path is PyTorch's own choice of kernel."""
    backward = backend != "sage"
    if backend != "sdpa" and (why := attention.unsupported_reason(backend, bench.hardware, bench.dtype, backward)):
        raise CannotRunError(why)
    if backend == "flash" and not torch.backends.cuda.is_flash_attention_available():
        raise CannotRunError("this build of PyTorch lacks it, as those for Windows do")
    report = Report()
    kernel = attention.choose(backend, bench.hardware, bench.dtype, backward, report)
    if kernel is None and backend != "sdpa":
        raise FaultError(f"The run fell back to sdpa: {'; '.join(report.not_engaged.values())}.")
    tokens, heads = bench.size(4096, 256) + 13, models.heads(bench)  # No multiple of a tile, as with a prompt joined.
    bench.figures["size"] = f"{tokens} tokens, {heads} heads, {'forward and backward' if backward else 'forward'}"
    inputs = bench.once(
        "attention", lambda: [bench.normal(1, tokens, heads, models.HEAD_SIZE, seed=n) for n in range(4)]
    )
    expected = bench.once("softmax", lambda: _by_definition(bench, inputs))
    layer: Any = nn.Module()
    layer.attend = attention.sdpa
    plain = bench.measure(_attending(bench, layer.attend, inputs, bench.dtype, backward)) if kernel else None
    with attention.installed(layer, kernel) if kernel else nullcontext():
        fast = bench.measure(_attending(bench, layer.attend, inputs, bench.dtype, backward))
    tolerance = bench.least_tolerance if bench.dtype == torch.float32 else _ATTENTION_ERROR
    bench.compare(fast, plain, expected if backward else expected[:1], tolerance if backward else _SAGE_ERROR)


@contextmanager
def _attending(
    bench: Bench, attend: Attend, inputs: Sequence[Tensor], dtype: torch.dtype, backward: bool
) -> Iterator[Work]:
    """`inputs` are queries, keys, values and the output's gradient, laid out as a projection leaves them."""
    *leaves, gradient = (tensor.to(bench.device, dtype, copy=True).transpose(1, 2) for tensor in inputs)

    def work() -> list[Tensor]:
        output = attend(*(leaf.requires_grad_(backward) for leaf in leaves))
        return [output, *(torch.autograd.grad(output, leaves, gradient) if backward else ())]

    with torch.set_grad_enabled(backward):
        yield work


def _by_definition(bench: Bench, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A head at a time, as it holds all of a head's weights."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.mT / query.shape[-1] ** 0.5).softmax(dim=-1) @ value

    heads = zip(*(tensor.split(1, dim=2) for tensor in inputs), strict=True)
    results = [bench.result(_attending(bench, attend, head, torch.float32, True)) for head in heads]
    return [torch.cat(parts, dim=1) for parts in zip(*results, strict=True)]


def in_place_lora(bench: Bench) -> None:
    fast = bench.measure(_adapted_layer(bench, bench.dtype, in_place=True))
    plain = bench.measure(_adapted_layer(bench, bench.dtype, in_place=False))
    bench.compare(fast, plain, bench.result(_adapted_layer(bench, torch.float32, in_place=False)))


@contextmanager
def _adapted_layer(bench: Bench, dtype: torch.dtype, in_place: bool) -> Iterator[Work]:
    tokens, width = bench.size((4096, 2048), (256, 128))
    bench.figures["size"] = f"{tokens} tokens of width {width}, rank {_RANK}, forward and backward"
    layer = nn.Linear(width, width, bias=False, device="meta")
    layer.weight = nn.Parameter((bench.normal(width, width) / 64).to(bench.device, dtype), requires_grad=False)
    settings = TrainSettings(rank=_RANK, alpha=_RANK)
    adapter = adapters.Adapter([Layer("0", "layer", 0, "layer", (width, width))], settings, bench.device)
    down, up = adapter.layers["0"].values()
    up.data.copy_(bench.normal(*up.shape, seed=1) / 4)
    x, gradient = (bench.normal(1, tokens, width, seed=seed).to(bench.device, dtype) for seed in (2, 3))
    x.requires_grad_()
    if in_place and not adapters.can_add_in_place(x):
        raise FaultError("The run did not add the LoRA in place.")

    def work() -> list[Tensor]:
        output = layer(x) if in_place else layer(x) + x @ down.to(dtype).T @ up.to(dtype).T
        return [output, *torch.autograd.grad(output, [x, down, up], gradient.clone())]

    with adapter.attached(nn.Sequential(layer)) if in_place else nullcontext():
        yield work


def fused_optimizer(bench: Bench) -> None:
    """The plain path is PyTorch's default, and the reference its loop over single tensors."""
    settings = TrainSettings(learning_rate=_RATE, weight_decay=_DECAY)
    unfused = partial(torch.optim.AdamW, lr=_RATE, weight_decay=_DECAY)

    def fused(parameters: list[nn.Parameter]) -> Any:
        optimizer = make_optimizer(parameters, settings, bench.device)
        if not optimizer.defaults.get("fused"):
            if bench.device.type in ("cpu", "cuda"):
                raise FaultError("The run did not use the fused kernel.")
            raise CannotRunError("PyTorch has no fused AdamW for this device")
        return optimizer

    fast = bench.measure(_stepping(bench, fused))
    plain = bench.measure(_stepping(bench, unfused))
    bench.compare(fast, plain, bench.result(_stepping(bench, partial(unfused, foreach=False))), _OPTIMIZER_ERROR)


@contextmanager
def _stepping(bench: Bench, make: Callable[[list[nn.Parameter]], Any]) -> Iterator[Work]:
    """Gives how far the first steps moved the weights. Later calls take one more step each, to be timed."""
    count, width = bench.size((560, 2048), (20, 128))
    bench.figures["size"] = f"{count} factors of rank {_RANK} and width {width}"
    start, gradients = (bench.normal(count, _RANK, width, seed=seed).to(bench.device) for seed in (0, 1))
    parameters = [nn.Parameter(values.clone()) for values in start]
    optimizer = make(parameters)
    skipping = can_skip_on_device(optimizer, bench.device)
    no, yes = (torch.tensor(flag, device=bench.device) for flag in (False, True))
    step = partial(step_unless, optimizer, no) if skipping else optimizer.step
    for number in range(_OPTIMIZER_STEPS):
        for parameter, gradient in zip(parameters, gradients.roll(number, dims=2), strict=True):
            parameter.grad = gradient.clone()
        step()
        if skipping:  # As after a loss that was not finite. It must change nothing.
            step_unless(optimizer, yes)
    moved = torch.stack([*parameters]).detach() - start

    def work() -> list[Tensor]:
        step()
        return [moved]

    yield work


def gdn_in_torch(bench: Bench) -> None:
    _gdn(bench, merged.merged)


def gdn_in_triton(bench: Bench) -> None:
    """Past its gate, which would turn a wrong kernel off."""
    scan = TritonScan()
    if why := scan.obstacle(*_chunk(bench)):
        raise CannotRunError(why)
    if (0, 0) < bench.hardware.capability < (7, 5):
        raise CannotRunError("Triton needs an NVIDIA card from the RTX 20 series on")
    _gdn(bench, scan)


def _gdn(bench: Bench, scan: Callable[[Chunk, State], Scanned]) -> None:
    chunk, state = _chunk(bench)

    def work(form: Callable[[Chunk, State], Scanned]) -> list[Tensor]:
        output, after = form(chunk, state)
        return [output, *(tensor for tensor in after if tensor is not None)]

    fast, plain = (bench.measure(nullcontext(partial(work, form))) for form in (scan, reference.plain))
    bench.compare(fast, plain, plain.later, max(GDN_TOLERANCE, bench.least_tolerance))


def _chunk(bench: Bench) -> tuple[Chunk, State]:
    """Keys and queries are positive before their rotation, and keys are scaled down, as in SANA-WM."""
    heads, size, frames, tokens = bench.size((20, 112, 3, 880), (2, 16, 3, 24))
    bench.figures["size"] = f"{frames} frames of {tokens} tokens, {heads} heads"

    def draw(seed: int, *shape: int) -> Tensor:
        return bench.normal(*shape, seed=seed).to(bench.device)

    q, k, v, signs = (draw(seed, 1, frames * tokens, heads, size).permute(0, 2, 3, 1) for seed in range(4))
    q, k, signs = q.abs(), k.abs() / (size * tokens) ** 0.5, signs.sign()
    beta, decay = draw(4, 1, heads, frames, tokens).sigmoid(), draw(5, 1, heads, frames).sigmoid()
    state = State(draw(6, 1, heads, size, size), draw(7, 1, heads, size, 1).abs())
    return Chunk(q * signs, k * signs, v, beta, decay, q, k), state
