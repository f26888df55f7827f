"""Tuning and launching the merged GDN scan's Triton kernels."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from .types import EPS, Chunk, Scanned, State, token_major_like, zero_state


class Tiling(NamedTuple):
    sizes: Mapping[str, int]
    warps: int
    stages: int


TILINGS: Mapping[str, Sequence[Tiling]] = {
    "summarise": (
        Tiling({"TILE": 64, "TOKENS": 16}, 4, 3),
        Tiling({"TILE": 64, "TOKENS": 32}, 8, 2),
        Tiling({"TILE": 32, "TOKENS": 32}, 4, 2),
    ),
    # One stage: a load that ran ahead of the barrier would see the previous frame's M half written.
    "scan_memory": (Tiling({"TILE": 16, "INNER": 16}, 4, 1), Tiling({"TILE": 32, "INNER": 16}, 8, 1)),
    "scan_normaliser": (Tiling({"TOKENS": 32}, 4, 2), Tiling({"TOKENS": 64}, 8, 2)),
    "read_out": (Tiling({"TOKENS": 32, "INNER": 16}, 4, 2), Tiling({"TOKENS": 64, "INNER": 16}, 8, 2)),
}
"""What the autotuner chooses from, by kernel."""

_TUNED_FOR = ("SIZE", "NORMALISED", "heads", "frames", "tokens", "k_c", "r_c")


class TritonScan:
    """Holds its own tuning results, so they go when its model does."""

    def __init__(self, tilings: Mapping[str, Sequence[Tiling]] = TILINGS) -> None:
        self._tilings = tilings
        self._installed = find_spec("triton") is not None

    def obstacle(self, chunk: Chunk, state: State | None = None) -> str | None:
        if not self._installed:
            return "Triton is not installed"
        if chunk.v.device.type != "cuda":
            return "it needs a CUDA device"
        if any(tensor is not None and tensor.dtype != torch.float32 for tensor in (*chunk, *(state or ()))):
            return "it needs fp32 inputs"
        return None

    @cached_property
    def kernels(self) -> dict[str, Any]:
        import triton

        from . import triton_kernels

        tuned = {}
        for name, tilings in self._tilings.items():
            kernel = getattr(triton_kernels, name)
            configs = [
                triton.Config(dict(sizes), num_warps=warps, num_stages=stages) for sizes, warps, stages in tilings
            ]
            tuned[name] = triton.autotune(configs, [key for key in _TUNED_FOR if key in kernel.arg_names])(kernel)
        return tuned

    def __call__(self, chunk: Chunk, state: State | None = None) -> Scanned:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(chunk.v.device) if chunk.v.is_cuda else nullcontext():
            return self._launch(chunk, zero_state(chunk) if state is None else state)

    def _launch(self, chunk: Chunk, state: State) -> Scanned:
        batch, heads, size, length = chunk.v.shape
        frames, lanes, tokens = chunk.frames, batch * heads, length // chunk.frames
        counts, sizes = (heads, frames, tokens), {"SIZE": size, "PADDED": max(16, 1 << (size - 1).bit_length())}
        beta, decay = _strided(chunk.token_beta), chunk.decay.contiguous()

        keep, write = (chunk.v.new_empty(lanes, frames, size, size) for _ in range(2))
        self.kernels["summarise"][
            lambda meta: (lanes * frames, _tiles(size, meta["TILE"]), _tiles(size, meta["TILE"]))
        ](*_strided(chunk.k_rot), *_strided(chunk.v), *beta, decay, keep, write, *counts, SIZE=size)
        memories = chunk.v.new_empty(2, batch, heads, frames, size, size)
        self.kernels["scan_memory"][lambda meta: (lanes, _tiles(size, meta["TILE"]), 2)](
            keep, write, state.memory.contiguous(), memories, frames, **sizes
        )
        normalisers, normaliser = chunk.v.new_empty(2, batch, heads, frames, size, 1), None
        if chunk.k is not None and state.normaliser is not None:
            self.kernels["scan_normaliser"][lanes, 2](
                *_strided(chunk.k), *beta, decay, state.normaliser.contiguous(), normalisers, *counts, **sizes
            )
            normaliser = normalisers[0, :, :, -1].clone()
        output = token_major_like(chunk.v)
        features = (*_strided(chunk.q_rot), *_strided(chunk.q_rot if chunk.q is None else chunk.q), *_strided(output))
        self.kernels["read_out"][lambda meta: (lanes * frames, _tiles(tokens, meta["TOKENS"]))](
            *features, memories, normalisers, *counts, **sizes, NORMALISED=normaliser is not None, EPS=EPS
        )
        return Scanned(output, State(memories[0, :, :, -1].clone(), normaliser))


def _strided(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (tensor, *tensor.stride())


def _tiles(extent: int, tile: int) -> int:
    return (extent + tile - 1) // tile
