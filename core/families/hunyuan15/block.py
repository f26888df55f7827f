"""HunyuanVideo 1.5's block for fp16 layers, between which both residual streams are fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .attention import patch_attention


def patch_block(block: Any) -> None:
    patch_attention(block.attn)
    block.forward = forward.__get__(block)


def forward(
    block: Any, video: Tensor, context: Tensor, time: Tensor, keys: Tensor | None, turns: Tensor
) -> tuple[Tensor, Tensor]:
    """diffusers' own forward serves the other precisions. It would hand fp32 to the layers, and gate in fp16."""
    if time.dtype != torch.float16:
        return type(block).forward(block, video, context, time, keys, turns)
    activated = functional.silu(time)
    # Each is a shift, a scale and a gate for attention, and the same three for the feed-forward.
    own, other = (norm.linear(activated).unsqueeze(1).chunk(6, dim=-1) for norm in (block.norm1, block.norm1_context))
    for_video, for_context = block.attn(
        modulated(block.norm1.norm, video, *own[:2]),
        modulated(block.norm1_context.norm, context, *other[:2]),
        keys,
        image_rotary_emb=turns,
    )
    video = torch.addcmul(video, own[2], for_video)
    context = torch.addcmul(context, other[2], for_context)
    video = torch.addcmul(video, own[5], block.ff(modulated(block.norm2, video, *own[3:5])))
    context = torch.addcmul(context, other[5], block.ff_context(modulated(block.norm2_context, context, *other[3:5])))
    return video, context


def modulated(norm: Any, stream: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """In the layers' precision."""
    return torch.addcmul(shift, norm(stream), 1 + scale).to(shift.dtype)
