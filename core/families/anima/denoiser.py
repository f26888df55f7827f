"""One call of Anima's DiT."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from ...devices import uploaded
from ...model.base import AroundBlocks, Denoiser, Tensors, run_blocks
from ..shared import as_stream, padded
from .block import KeysValues

CONTEXT_ROWS = 512
"""The DiT attends, unmasked, to the adapter's output padded with zeros to this length. The zeros matter."""
_REMEMBERED_BYTES = 1 << 26
"""Of the device's memory: a few hundred captions. A CPU gives eight times as much."""


def folds_padding(device: torch.device, dtype: torch.dtype) -> bool:
    """Zero rows give zero keys and values, so one of them, biased by the log of their number, can stand for all.

    That is measured faster on a CPU. A GPU's fastest kernels take no bias, and 16 bits would round it.
    """
    return device.type == "cpu" and dtype == torch.float32


@dataclass(frozen=True)
class Context:
    rows: Tensor
    bias: Tensor | None
    """Added to the attention logits of each row, [batch, 1, 1, rows]."""
    known: dict[int, KeysValues] = field(default_factory=dict)
    """Each block's keys and values of these rows, from the first step on."""


class AnimaDenoiser(Denoiser):
    savings = "the rotary table, the adapter's output and, in sampling, the prompt's keys and values"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adapter_outputs: dict[bytes, Tensor] = {}
        self._remembered = 0

    @torch.no_grad()
    def prepare(self, conditions: Sequence[Tensors]) -> Context:
        device = self.loaded.device
        dtype = self.loaded.dtype
        adapted = [self._adapted(condition) for condition in conditions]
        rows, mask = padded(adapted, device, dtype)
        lengths = mask.sum(dim=1, keepdim=True)

        if folds_padding(device, dtype) and not self.reference:
            self.report.engaged["folded padding"] = "the prompt's zero rows are one biased key (exact)"
            counts = torch.cat([mask, (CONTEXT_ROWS - lengths).clamp_min(0)], dim=1)
            return Context(functional.pad(rows, (0, 0, 0, 1)), counts.float().log()[:, None, None])
        rows = functional.pad(rows, (0, 0, 0, max(0, CONTEXT_ROWS - rows.shape[1])))
        if max(CONTEXT_ROWS, min(map(len, adapted))) == rows.shape[1]:
            return Context(rows, None)
        seen = torch.arange(rows.shape[1], device=device) < lengths.clamp_min(CONTEXT_ROWS)
        return Context(rows, seen.to(dtype).log()[:, None, None])

    def _adapted(self, condition: Tensors) -> Tensor:
        """The adapter is frozen, so a caption goes through it once in a run, and alone: its batch cannot affect it."""
        device = self.loaded.device
        states = condition["states"]
        ids = condition["t5_ids"]
        key = hashlib.sha256(
            b"".join(t.cpu().contiguous().view(torch.uint8).numpy().data for t in (states, ids))
        ).digest()
        if (rows := self._adapter_outputs.get(key)) is None:
            inputs = uploaded(states, device, self.loaded.dtype)[None], uploaded(ids, device, torch.long)[None]
            with torch.autocast(device.type, enabled=False):  # A preview has it on, and shares the memory with steps.
                rows = self.loaded.nets["adapter"](*inputs)[0]
            if not self.reference and self._remembered < _REMEMBERED_BYTES * (8 if device.type == "cpu" else 1):
                self._adapter_outputs[key] = rows
                self._remembered += rows.nbytes
        if "t5_weights" not in condition:
            return rows
        return rows * uploaded(condition["t5_weights"], device, rows.dtype)[:, None]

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
        frames, height, width = latent.shape[2:]
        x = latent.to(self.loaded.dtype)
        if height % 2 or width % 2:
            x = functional.pad(x, (0, width % 2, 0, height % 2, 0, 0), mode="circular")
        x = torch.cat([x, torch.zeros_like(x[:, :1])], dim=1)
        tokens = dit.patch_embed(x).flatten(1, 3).clone()  # A view would get a compiled graph of its own.
        shared, time = dit.time_embed(tokens, sigma.float())
        tokens = as_stream(tokens)

        def blocks(tokens: Tensor) -> Tensor:
            rotary = self._rotary(
                x, lambda: tuple(table.chunk(2, dim=-1)[0][:, None].contiguous() for table in dit.rope(x))
            )
            activated = functional.silu(time)
            reuse = not (self.reference or torch.is_grad_enabled())
            for place, block in enumerate(dit.transformer_blocks):
                context = prepared.known.get(place, prepared.rows) if reuse else prepared.rows
                last, keys_values = self._call_block(block, tokens, activated, shared, rotary, context, prepared.bias)
                tokens = torch.addcmul(*last)
                del last
                if reuse:
                    prepared.known[place] = keys_values
            return tokens

        patches = dit.proj_out(dit.norm_out(around(tokens, blocks), time, shared).to(x.dtype))
        velocity = rearrange(patches, "b (f h w) (y x c) -> b c f (h y) (w x)", f=frames, h=x.shape[-2] // 2, y=2, x=2)
        return velocity[..., :height, :width].float()
