"""One call of Anima's DiT."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..base import AroundBlocks, Denoiser, Tensors, run_blocks
from ..shared import padded

CONTEXT_ROWS = 512
"""The DiT attends, unmasked, to the adapter's output padded with zeros to this length. The zeros matter."""


@dataclass(frozen=True)
class Context:
    rows: Tensor
    bias: Tensor | None
    """Added to the attention logits of each row, [batch, 1, 1, rows]."""


class AnimaDenoiser(Denoiser):
    @torch.no_grad()
    def prepare(self, conditions: Sequence[Tensors]) -> Context:
        device, dtype = self.loaded.device, self.loaded.dtype
        states, state_mask = padded([c["states"] for c in conditions], device, dtype)
        ids, mask = padded([c["t5_ids"] for c in conditions], device, torch.long)
        weights, _ = padded([c.get("t5_weights", torch.ones(len(c["t5_ids"]))) for c in conditions], device, dtype)
        rows = self.loaded.nets["adapter"](states, ids, mask, state_mask) * weights.unsqueeze(-1)
        lengths = mask.sum(dim=1, keepdim=True)

        # Zero rows give zero keys and values, so one of them, biased by the log of their number, stands for all.
        # A GPU's fastest kernel takes no bias, and 16 bits would round it.
        if device.type == "cpu" and dtype == torch.float32 and not self.reference:
            self.report.engaged["folded padding"] = "the prompt's zero rows are one biased key (exact)"
            counts = torch.cat([mask, (CONTEXT_ROWS - lengths).clamp_min(0)], dim=1)
            return Context(functional.pad(rows, (0, 0, 0, 1)), counts.float().log()[:, None, None])
        rows = functional.pad(rows, (0, 0, 0, max(0, CONTEXT_ROWS - rows.shape[1])))
        seen = torch.arange(rows.shape[1], device=device) < lengths.clamp_min(CONTEXT_ROWS)
        return Context(rows, None if seen.all() else seen.to(dtype).log()[:, None, None])

    def __call__(
        self,
        latent: Tensor,
        sigma: Tensor,
        prepared: Context,
        *,
        next_sigma: Tensor | None = None,
        around: AroundBlocks = run_blocks,
    ) -> Tensor:
        dit = self.loaded.nets["dit"]
        batch, channels, frames, height, width = latent.shape
        x = latent.to(self.loaded.dtype)
        if height % 2 or width % 2:
            x = functional.pad(x, (0, width % 2, 0, height % 2, 0, 0), mode="circular")
        x = torch.cat([x, torch.zeros_like(x[:, :1])], dim=1)
        tokens = dit.patch_embed(x).flatten(1, 3)
        shared_modulation, time = dit.time_embed(tokens, sigma.float())

        def blocks(tokens: Tensor) -> Tensor:
            rotary, context = dit.rope(x), prepared.rows.expand(batch, -1, -1)
            for block in dit.transformer_blocks:
                tokens = self._call_block(block, tokens, context, time, shared_modulation, rotary, None, prepared.bias)
            return tokens

        patches = dit.proj_out(dit.norm_out(around(tokens, blocks), time, shared_modulation))
        patches = patches.view(batch, frames, x.shape[-2] // 2, x.shape[-1] // 2, 2, 2, channels)
        velocity = torch.einsum("bfhwyxc->bcfhywx", patches).reshape(batch, channels, frames, *x.shape[-2:])
        return velocity[..., :height, :width].float()
