"""The GDN scan as it is defined, a frame at a time: the plain reference, and the same without flipped copies."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .types import EPS, Chunk, Scanned, State, zero_state

Readings = tuple[Tensor, Tensor | None]
"""Numerators and, unless it is the camera scan, denominators."""


def plain(chunk: Chunk, state: State | None = None) -> Scanned:
    return _both_ways(chunk, state, reverse_by_flipping)


def flip_free(chunk: Chunk, state: State | None = None) -> Scanned:
    return _both_ways(chunk, state, reverse_in_place)


def reverse_by_flipping(chunk: Chunk) -> Readings:
    def flip(features: Tensor) -> Tensor:
        return features.unflatten(3, (chunk.frames, -1)).flip(3).flatten(3)

    q, k = (None if features is None else flip(features) for features in (chunk.q, chunk.k))
    flipped = Chunk(flip(chunk.q_rot), flip(chunk.k_rot), flip(chunk.v), chunk.beta.flip(2), chunk.decay.flip(2), q, k)
    (numerator, denominator), _ = _sweep(flipped, zero_state(chunk), range(chunk.frames), read_first=True)
    return flip(numerator), None if denominator is None else flip(denominator)


def reverse_in_place(chunk: Chunk) -> Readings:
    return _sweep(chunk, zero_state(chunk), reversed(range(chunk.frames)), read_first=True)[0]


def _both_ways(chunk: Chunk, state: State | None, reverse: Callable[[Chunk], Readings]) -> Scanned:
    state = zero_state(chunk) if state is None else state
    (output, denominator), state = _sweep(chunk, state, range(chunk.frames), read_first=False)
    reverse_numerator, reverse_denominator = reverse(chunk)
    output += reverse_numerator
    if denominator is not None and reverse_denominator is not None:
        output /= denominator + reverse_denominator + EPS
    return Scanned(output, state)


def _sweep(chunk: Chunk, state: State, order: Iterable[int], *, read_first: bool) -> tuple[Readings, State]:
    numerator = chunk.v.new_empty(chunk.v.shape)
    denominator = None if chunk.q is None else torch.empty_like(numerator[:, :, :1])
    for index in order:
        updated = _update(chunk, state, index)
        seen = state if read_first else updated
        chunk.frame(numerator, index).copy_(seen.memory @ _packed(chunk, chunk.q_rot, index))
        if denominator is not None and chunk.q is not None and seen.normaliser is not None:
            chunk.frame(denominator, index).copy_(seen.normaliser.mT @ _packed(chunk, chunk.q, index))
        state = updated
    return (numerator, denominator), state


def _update(chunk: Chunk, state: State, index: int) -> State:
    beta, decay = chunk.token_beta[:, :, index, None], chunk.decay[:, :, index, None, None]
    keys, memory = _packed(chunk, chunk.k_rot, index), state.memory * decay
    memory = memory + ((_packed(chunk, chunk.v, index) - memory @ keys) * beta) @ keys.mT
    if chunk.k is None or state.normaliser is None:
        return State(memory)
    keys, normaliser = _packed(chunk, chunk.k, index), state.normaliser * decay
    return State(memory, normaliser + keys @ ((1 - normaliser.mT @ keys) * beta).mT)


def _packed(chunk: Chunk, features: Tensor, index: int) -> Tensor:
    """A product's rounding depends on its operands' strides. Packing gives both reverse scans the same bits."""
    return chunk.frame(features, index).contiguous()
