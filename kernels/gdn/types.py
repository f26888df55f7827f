"""What every form of SANA-WM's gated delta net (GDN) scan takes and gives.

Per head, with a frame's keys K, values V and queries Q as [size, tokens] matrices and ' for "after rotation":

    memory      M = decay M;  M += ((V - M K') beta) K'^T        numerator    M Q'
    normaliser  z = decay z;  z += K (beta (1 - K^T z))          denominator  z^T Q

A frame is read twice: going forward after its own update, and going backward, from zero, after the updates of the
frames behind it. The output is the sum of the numerators over the sum of the denominators. The camera scan has
numerators only. Only the forward M and z pass from one chunk to the next.
"""

from typing import NamedTuple

from torch import Tensor

EPS = 1e-8


class Chunk(NamedTuple):
    """Features are fp32 [batch, heads, size, frames x tokens], frame by frame, with any strides."""

    q_rot: Tensor
    k_rot: Tensor
    v: Tensor
    beta: Tensor
    """[batch, heads, frames, tokens], or [batch, heads, frames] for one gate a frame."""
    decay: Tensor
    """[batch, heads, frames]."""
    q: Tensor | None = None
    k: Tensor | None = None
    """With `q`, the features before rotation. The camera scan leaves both out."""

    @property
    def frames(self) -> int:
        return self.decay.shape[2]

    @property
    def token_beta(self) -> Tensor:
        """A view of the gate as [batch, heads, frames, tokens]."""
        beta = self.beta if self.beta.ndim == 4 else self.beta[..., None]
        return beta.expand(-1, -1, -1, self.v.shape[3] // self.frames)

    def frame(self, features: Tensor, index: int) -> Tensor:
        tokens = features.shape[3] // self.frames
        return features[..., index * tokens : (index + 1) * tokens]


class State(NamedTuple):
    memory: Tensor
    """[batch, heads, value channel, key channel]."""
    normaliser: Tensor | None = None
    """[batch, heads, size, 1]. The camera scan has none."""


class Scanned(NamedTuple):
    output: Tensor
    """Shaped like the values."""
    state: State


def zero_state(chunk: Chunk) -> State:
    batch, heads, size, _ = chunk.v.shape
    normaliser = None if chunk.k is None else chunk.v.new_zeros(batch, heads, size, 1)
    return State(chunk.v.new_zeros(batch, heads, size, size), normaliser)


def token_major_like(features: Tensor) -> Tensor:
    """An empty tensor of that shape whose memory is [batch, tokens, heads, size], as the next layer wants it."""
    batch, heads, size, length = features.shape
    return features.new_empty(batch, length, heads, size).permute(0, 2, 3, 1)
