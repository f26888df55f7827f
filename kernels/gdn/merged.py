"""The GDN scan with three large products a frame.

A frame's update is M = M W + U, with W = decay (I - K' beta K'^T) and U = V beta K'^T. Both directions share W and U,
scan in [size, size] space, and are read together as (M_forward + M_reverse) Q'.
"""

import torch
from torch import Tensor

from .types import EPS, Chunk, Scanned, State, token_major_like, zero_state


def merged(chunk: Chunk, state: State | None = None) -> Scanned:
    state = zero_state(chunk) if state is None else state
    memories, memory = _memories(chunk, state.memory.mT)
    denominators, normaliser = None, None
    if chunk.q is not None and chunk.k is not None and state.normaliser is not None:
        denominators, normaliser = _denominators(chunk, chunk.q, chunk.k, state.normaliser)
    output = token_major_like(chunk.v)
    for index, both in enumerate(memories):
        queries = chunk.frame(chunk.q_rot, index)
        reading = chunk.frame(output, index).mT.copy_(queries.mT @ both)
        if index == chunk.frames - 1:  # The reverse scan's zero state, which turns an infinite query into NaN.
            reading.add_((torch.zeros_like(both[:, :, :1]) @ queries).mT)
        if denominators is not None:
            reading.div_(denominators[index].mT)
    return Scanned(output, State(memory.mT.contiguous(), normaliser))


def _memories(chunk: Chunk, memory: Tensor) -> tuple[list[Tensor], Tensor]:
    """M_forward + M_reverse for each frame, and the last M_forward. Every M, W and U here is transposed."""
    identity = torch.eye(memory.shape[-1], dtype=memory.dtype, device=memory.device)
    steps, memories = [], []
    for index in range(chunk.frames):
        keys = chunk.frame(chunk.k_rot, index)
        gated = keys * chunk.token_beta[:, :, index, None]
        keep = (identity - gated @ keys.mT) * chunk.decay[:, :, index, None, None]
        write = gated @ chunk.frame(chunk.v, index).mT
        memory = keep @ memory + write
        steps.append((keep, write))
        memories.append(memory)
    reverse = torch.zeros_like(memory)
    for index in range(chunk.frames - 1, 0, -1):
        keep, write = steps.pop()
        reverse = keep @ reverse + write
        memories[index - 1] = memories[index - 1] + reverse
    return memories, memory


def _denominators(chunk: Chunk, q: Tensor, k: Tensor, normaliser: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each frame's denominators as [batch, heads, 1, tokens], and the last forward normaliser."""

    def update(row: Tensor, index: int) -> Tensor:
        keys, row = chunk.frame(k, index), row * chunk.decay[:, :, index, None, None]
        return row + ((1 - row @ keys) * chunk.token_beta[:, :, index, None]) @ keys.mT

    reverse = [torch.zeros_like(normaliser.mT)]
    for index in range(chunk.frames - 1, 0, -1):
        reverse.append(update(reverse[-1], index))
    forward, denominators = normaliser.mT, []
    for index in range(chunk.frames):
        forward = update(forward, index)
        # Two rows, not their sum: infinity times each may cancel to NaN, where times the sum it would not.
        both = torch.cat([forward, reverse.pop()], dim=2) @ chunk.frame(q, index)
        denominators.append(both.sum(dim=2, keepdim=True) + EPS)
    return denominators, forward.mT
