"""The GDN scan as a model calls it: the fastest form that has agreed with the next slower one."""

import torch

from ..gate import Gate, GateStatus
from .launch import TritonScan
from .merged import merged
from .reference import flip_free, plain
from .types import Chunk, Scanned, State

TOLERANCE = 1e-4
"""For the forms that add in another order than the reference. Their rounding error is about 1e-6."""


class GdnScan:
    """One per loaded model."""

    def __init__(self) -> None:
        kernels = TritonScan()
        exact = Gate("flip-free GDN scan", flip_free, plain, obstacle=_gradients)
        in_torch = Gate("merged GDN scan", merged, exact, tolerance=TOLERANCE, obstacle=_gradients)
        in_triton = Gate(
            "Triton GDN kernels",
            kernels,
            in_torch,
            tolerance=TOLERANCE,
            obstacle=lambda chunk, state: _gradients(chunk, state) or kernels.obstacle(chunk, state),
        )
        self._gates = (in_triton, in_torch, exact)

    def __call__(self, chunk: Chunk, state: State | None = None) -> Scanned:
        _check(chunk, state)
        return self._gates[0](chunk, state)

    def start_run(self) -> None:
        for gate in self._gates:
            gate.start_run()

    def statuses(self) -> list[GateStatus]:
        """Since `start_run`, from the fastest form down to the first that served every call that reached it."""
        statuses = []
        for gate in self._gates:
            statuses.append(gate.status)
            if statuses[-1].why_not is None:
                break
        return statuses


def _gradients(chunk: Chunk, state: State | None) -> str | None:
    wanted = any(tensor is not None and tensor.requires_grad for tensor in (*chunk, *(state or ())))
    return "it has no backward pass" if wanted and torch.is_grad_enabled() else None


def _check(chunk: Chunk, state: State | None) -> None:
    """The kernels would read out of bounds where torch raises or broadcasts."""
    batch, heads, size, length = chunk.v.shape
    frames = chunk.frames
    if frames < 1 or length % frames:
        raise ValueError(f"{length} tokens do not make {frames} frames")
    if (chunk.q is None) != (chunk.k is None) or (state and (state.normaliser is None) != (chunk.k is None)):
        raise ValueError("q, k and the normaliser come together or not at all")
    wanted: list[tuple[torch.Tensor | None, tuple[int, ...]]]
    wanted = [(features, (batch, heads, size, length)) for features in (chunk.q_rot, chunk.k_rot, chunk.q, chunk.k)]
    wanted += [(chunk.decay, (batch, heads, frames)), (chunk.token_beta, (batch, heads, frames, length // frames))]
    if state:
        wanted += [(state.memory, (batch, heads, size, size)), (state.normaliser, (batch, heads, size, 1))]
    for tensor, shape in wanted:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"a tensor of shape {list(tensor.shape)} was given where {list(shape)} is needed")
