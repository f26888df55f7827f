"""Joint attention over video and context tokens, with at most a mask on the keys.

diffusers' processor builds a tokens-by-tokens mask in every block: 2.6 GB at 480p and 121 frames. Masking queries as
well changes only the outputs of padding, which nothing reads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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
        def heads(projection: Any, tokens: Tensor) -> Tensor:
            return projection(tokens).unflatten(2, (attn.heads, -1))

        def joined(for_video: Any, norm: Any, for_context: Any, context_norm: Any) -> Tensor:
            video, context = heads(for_video, hidden_states), heads(for_context, encoder_hidden_states)
            if norm is not None:
                video, context = _rotate(norm(video), image_rotary_emb), context_norm(context)
            return torch.cat([video, context], dim=1).transpose(1, 2)

        mixed = functional.scaled_dot_product_attention(
            joined(attn.to_q, attn.norm_q, attn.add_q_proj, attn.norm_added_q),
            joined(attn.to_k, attn.norm_k, attn.add_k_proj, attn.norm_added_k),
            joined(attn.to_v, None, attn.add_v_proj, None),
            attention_mask,
        )
        lengths = [hidden_states.shape[1], encoder_hidden_states.shape[1]]
        video, context = mixed.transpose(1, 2).flatten(2).split(lengths, dim=1)
        return attn.to_out[0](video), attn.to_add_out(context)


def rotations(cos: Tensor, sin: Tensor) -> Tensor:
    """diffusers' tables, which repeat each angle, as one complex number per pair: [tokens, 1, head size / 2]."""
    return torch.complex(cos[:, ::2], sin[:, ::2]).unsqueeze(1)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
