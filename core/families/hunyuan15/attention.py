"""Joint attention over video and context tokens, with at most a mask on the keys.

diffusers' processor builds a tokens-by-tokens mask in every block: 2.6 GB at 480p and 121 frames. Masking queries as
well changes only the outputs of padding, which nothing reads.
"""

from typing import Any

import torch
from torch import Tensor

from ...accel.attention import sdpa
from ...accel.compile import project


class JointAttention:
    """A diffusers attention processor. It holds no state: the mask, or None, arrives with each call."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None,
        image_rotary_emb: Tensor,
    ) -> tuple[Tensor, Tensor]:
        query, key, value = project(attn, hidden_states)
        video = _rotate(attn.norm_q(query), image_rotary_emb), _rotate(attn.norm_k(key), image_rotary_emb), value
        query, key, value = (
            linear(encoder_hidden_states).unflatten(2, (attn.heads, -1))
            for linear in (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
        )
        context = attn.norm_added_q(query), attn.norm_added_k(key), value
        joined = [torch.cat(pair, dim=1).transpose(1, 2) for pair in zip(video, context, strict=True)]
        del video
        mixed = attn.attend(*joined, attention_mask)
        lengths = [hidden_states.shape[1], encoder_hidden_states.shape[1]]
        for_video, for_context = mixed.transpose(1, 2).flatten(2).split(lengths, dim=1)
        return attn.to_out[0](for_video), attn.to_add_out(for_context)


def patch_attention(attn: Any) -> None:
    attn.set_processor(JointAttention())
    attn.attend = sdpa
    attn.fused = None


def rotations(cos: Tensor, sin: Tensor) -> Tensor:
    """diffusers' tables, which repeat each angle, as [tokens, 1, head size / 2, cos and sin]."""
    return torch.stack([cos[:, ::2], sin[:, ::2]], dim=-1).unsqueeze(1)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """One complex product is the fastest eagerly, but the compiler has no complex numbers."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        (first, second), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(x.dtype)
