# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
"""The merged GDN scan's Triton kernels. This module needs Triton, so it is imported only when they are launched.

Products are IEEE fp32: TF32 would miss the gate's tolerance. Features come with their four strides, named after
batch, head, channel and token. Scratch tensors are packed, with axis 0 for the direction where they have one.
Padding lanes load as zero, and are zeroed again wherever an infinity could have turned them into NaN.
"""

import triton
import triton.language as tl


@triton.jit
def summarise(
    k, k_b, k_h, k_c, k_n,
    v, v_b, v_h, v_c, v_n,
    beta, beta_b, beta_h, beta_t, beta_n,
    decay, keep, write,
    heads, frames, tokens,
    SIZE: tl.constexpr, TILE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """One tile of one frame's W (`keep`) and U (`write`)."""
    slot = tl.program_id(0).to(tl.int64)
    batch, head, frame = slot // frames // heads, slot // frames % heads, slot % frames
    rows = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(2).to(tl.int64) * TILE + tl.arange(0, TILE)
    k += batch * k_b + head * k_h + frame * tokens * k_n
    v += batch * v_b + head * v_h + frame * tokens * v_n
    beta += batch * beta_b + head * beta_h + frame * beta_t

    overlap = tl.zeros((TILE, TILE), tl.float32)
    written = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, tokens, TOKENS):
        n = start + tl.arange(0, TOKENS)
        left = (rows < SIZE)[:, None] & (n < tokens)[None, :]
        right = (n < tokens)[:, None] & (columns < SIZE)[None, :]
        gated = tl.load(k + n[:, None] * k_n + columns[None, :] * k_c, right, 0.0)
        gated *= tl.load(beta + n * beta_n, n < tokens, 0.0)[:, None]
        keys = tl.load(k + rows[:, None] * k_c + n[None, :] * k_n, left, 0.0)
        overlap = tl.dot(keys, gated, overlap, input_precision="ieee")
        values = tl.load(v + rows[:, None] * v_c + n[None, :] * v_n, left, 0.0)
        written = tl.dot(values, gated, written, input_precision="ieee")

    identity = tl.where(rows[:, None] == columns[None, :], 1.0, 0.0)
    cells = (slot * SIZE + rows[:, None]) * SIZE + columns[None, :]
    inside = (rows < SIZE)[:, None] & (columns < SIZE)[None, :]
    tl.store(keep + cells, (identity - overlap) * tl.load(decay + slot), inside)
    tl.store(write + cells, written, inside)


@triton.jit
def scan_memory(
    keep, write, initial, memories, frames,
    SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Some rows of M as each frame reads them, in one direction. Rows never mix, so programs share nothing."""
    lane, backward = tl.program_id(0).to(tl.int64), tl.program_id(2)
    rows, columns = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)
    cells = rows[:, None] * SIZE + columns[None, :]
    inside = (rows < SIZE)[:, None] & (columns < SIZE)[None, :]
    keep += lane * frames * SIZE * SIZE
    write += lane * frames * SIZE * SIZE
    memories += (backward * tl.num_programs(0) + lane) * frames * SIZE * SIZE

    # Forward, M starts as `initial` and frame t's update gives slot t. Backward, it starts as zero in the last slot
    # and frame t's update gives slot t - 1.
    before = initial + lane * SIZE * SIZE
    if backward == 1:
        before = memories + (frames - 1) * SIZE * SIZE
        tl.store(before + cells, 0.0, inside)
    for step in range(backward, frames):
        frame = step + backward * (frames - 2 * step)
        # M is read back in slices, since a whole W would not fit in registers. Other threads wrote those slices.
        tl.debug_barrier()
        memory = tl.load(write + frame * SIZE * SIZE + cells, inside, 0.0)
        for start in range(0, SIZE, INNER):
            inner = start + tl.arange(0, INNER)
            left = (rows < SIZE)[:, None] & (inner < SIZE)[None, :]
            right = (inner < SIZE)[:, None] & (columns < SIZE)[None, :]
            old = tl.load(before + rows[:, None] * SIZE + inner[None, :], left, 0.0)
            kept = tl.load(keep + (frame * SIZE + inner[:, None]) * SIZE + columns[None, :], right, 0.0)
            memory = tl.dot(old, kept, memory, input_precision="ieee")
        before = memories + (frame - backward) * SIZE * SIZE
        tl.store(before + cells, memory, inside)


@triton.jit
def scan_normaliser(
    k, k_b, k_h, k_c, k_n,
    beta, beta_b, beta_h, beta_t, beta_n,
    decay, initial, normalisers,
    heads, frames, tokens,
    SIZE: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """z as each frame reads it, in one direction, in the slots that `scan_memory` uses."""
    lane, backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, PADDED).to(tl.int64)
    real = channels < SIZE
    k += lane // heads * k_b + lane % heads * k_h
    beta += lane // heads * beta_b + lane % heads * beta_h
    normalisers += (backward * tl.num_programs(0) + lane) * frames * SIZE

    z = tl.zeros((PADDED,), tl.float32)
    if backward == 1:
        tl.store(normalisers + (frames - 1) * SIZE + channels, z, real)
    else:
        z = tl.load(initial + lane * SIZE + channels, real, 0.0)
    for step in range(backward, frames):
        frame = (step + backward * (frames - 2 * step)).to(tl.int64)
        z = tl.where(real, z * tl.load(decay + lane * frames + frame), 0.0)
        change = tl.zeros((PADDED, TOKENS), tl.float32)
        for start in range(0, tokens, TOKENS):
            n = start + tl.arange(0, TOKENS)
            cells = channels[:, None] * k_c + (frame * tokens + n)[None, :] * k_n
            keys = tl.load(k + cells, real[:, None] & (n < tokens)[None, :], 0.0)
            gate = tl.load(beta + frame * beta_t + n * beta_n, n < tokens, 0.0)
            change += keys * tl.where(n < tokens, (1.0 - tl.sum(keys * z[:, None], 0)) * gate, 0.0)[None, :]
        z += tl.sum(change, 1)
        tl.store(normalisers + (frame - backward) * SIZE + channels, z, real)


@triton.jit
def read_out(
    q_rot, r_b, r_h, r_c, r_n,
    q, q_b, q_h, q_c, q_n,
    out, o_b, o_h, o_c, o_n,
    memories, normalisers,
    heads, frames, tokens,
    SIZE: tl.constexpr, PADDED: tl.constexpr, NORMALISED: tl.constexpr, EPS: tl.constexpr,
    TOKENS: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """The output for some tokens of one frame."""
    slot, slots = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    batch, head, frame = slot // frames // heads, slot // frames % heads, slot % frames
    n = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    position, channels = (frame * tokens + n)[:, None], tl.arange(0, PADDED)
    q_rot += batch * r_b + head * r_h
    q += batch * q_b + head * q_h

    numerator = tl.zeros((TOKENS, PADDED), tl.float32)
    forward, reverse = tl.zeros((TOKENS,), tl.float32), tl.zeros((TOKENS,), tl.float32)
    poison = tl.zeros((TOKENS,), tl.float32)
    for start in range(0, SIZE, INNER):
        inner = (start + tl.arange(0, INNER)).to(tl.int64)
        left = (n < tokens)[:, None] & (inner < SIZE)[None, :]
        right = (inner < SIZE)[:, None] & (channels < SIZE)[None, :]
        cells = memories + (slot * SIZE + channels[None, :]) * SIZE + inner[:, None]
        both = tl.load(cells, right, 0.0) + tl.load(cells + slots * SIZE * SIZE, right, 0.0)
        queries = tl.load(q_rot + position * r_n + inner[None, :] * r_c, left, 0.0)
        numerator = tl.dot(queries, both, numerator, input_precision="ieee")
        if frame == frames - 1:  # The reverse scan's zero state, which turns an infinite query into NaN.
            poison += tl.sum(queries * 0.0, 1)
        if NORMALISED:
            queries = tl.load(q + position * q_n + inner[None, :] * q_c, left, 0.0)
            z = normalisers + slot * SIZE + inner
            forward += tl.sum(queries * tl.load(z, inner < SIZE, 0.0)[None, :], 1)
            reverse += tl.sum(queries * tl.load(z + slots * SIZE, inner < SIZE, 0.0)[None, :], 1)

    numerator += poison[:, None]
    if NORMALISED:
        numerator /= (forward + reverse + EPS)[:, None]
    out += batch * o_b + head * o_h + position * o_n + channels[None, :] * o_c
    tl.store(out, numerator, (n < tokens)[:, None] & (channels < SIZE)[None, :])
