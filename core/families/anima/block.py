"""Anima's transformer block, over diffusers' layers. It takes the prompt's keys and values if they are known."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...accel.attention import sdpa
from ...accel.compile import project

KeysValues = tuple[Tensor, Tensor]
Residual = tuple[Tensor, Tensor, Tensor]
"""Tokens, a gate and an update: the arguments of `addcmul`."""


def patch_block(block: Any) -> None:
    block.attn1.attend = block.attn2.attend = sdpa
    block.attn1.fused = None
    block.forward = forward.__get__(block)


def forward(
    block: Any,
    tokens: Tensor,
    time: Tensor,
    shared: Tensor,
    rotary: tuple[Tensor, Tensor],
    context: Tensor | KeysValues,
    bias: Tensor | None,
) -> tuple[Residual, KeysValues]:
    """`time` has been through its SiLU. `rotary` is cos and sin, [tokens, 1, head size / 2].
    `tokens` may be fp32 beside fp16 layers, and then each gated sum is too.

    The caller takes the last sum. Checkpointing recomputes only as far as the last tensor that the backward pass needs,
    so with that sum's gate outside, it stops short of the feed-forward's second product: a quarter of the block.
    """
    x, gate = _modulated(block.norm1, tokens, time, shared)
    own = block.attn1
    query, key, value = project(own, x)
    query, key = _rotated(_normed(own.norm_q, query), *rotary), _rotated(_normed(own.norm_k, key), *rotary)
    tokens = torch.addcmul(tokens, gate, _mixed(own, query, key, value, None))

    x, gate = _modulated(block.norm2, tokens, time, shared)
    cross = block.attn2
    if isinstance(context, Tensor):
        key, value = (linear(context).unflatten(-1, (cross.heads, -1)) for linear in (cross.to_k, cross.to_v))
        context = _normed(cross.norm_k, key), value
    key, value = (part.expand(len(tokens), -1, -1, -1) for part in context)
    query = _normed(cross.norm_q, cross.to_q(x).unflatten(-1, (cross.heads, -1)))
    tokens = torch.addcmul(tokens, gate, _mixed(cross, query, key, value, bias))

    x, gate = _modulated(block.norm3, tokens, time, shared)
    return (tokens, gate, block.ff(x)), context


def _modulated(norm: Any, tokens: Tensor, time: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    shift, scale, gate = (norm.linear_2(norm.linear_1(time)) + shared).unsqueeze(1).chunk(3, dim=-1)
    with _own_precision(tokens):
        return torch.addcmul(shift, norm.norm(tokens), 1 + scale).to(shift.dtype), gate


def _normed(norm: Any, x: Tensor) -> Tensor:
    with _own_precision(x):
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _own_precision(x: Tensor) -> torch.autocast:
    """CUDA's autocast would make a norm's output fp32, and double what training keeps of it."""
    return torch.autocast(x.device.type, enabled=False)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    halves = [torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)]
    return torch.cat(halves, dim=-1).to(x.dtype)


def _mixed(attention: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    mixed = attention.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias)
    return attention.to_out[0](mixed.transpose(1, 2).flatten(2))
