"""One call of HunyuanVideo 1.5's DiT, over diffusers' modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from ...devices import uploaded
from ...model.base import AroundBlocks, Denoiser, Tensors, run_blocks
from ..shared import as_stream, padded
from . import trim
from .attention import rotations
from .block import modulated

_TEXT, _GLYPH, _IMAGE = range(3)
"""Rows of the DiT's table of token kinds."""


@dataclass(frozen=True)
class Prepared:
    text: Tensor
    pooled_text: Tensor
    others: Tensor
    """The glyph and image tokens, already projected: they don't depend on the timestep."""
    valid: Tensor | None
    start: Tensor | None
    """The first frame's latent, [batch, channels, 1, height, width]."""


class Hunyuan15Denoiser(Denoiser):
    savings = "the rotary table, and the glyph and vision projections"

    def prepare(self, conditions: Sequence[Tensors]) -> Prepared:
        """The trim reads its masks, so the streams stay on the CPU until it is done."""
        dtype = self.loaded.dtype
        config = self.loaded.nets["dit"].config

        def stream(key: str, width: int) -> tuple[Tensor, Tensor]:
            return padded([c.get(key, torch.zeros(0, width)) for c in conditions], torch.device("cpu"), dtype)

        streams = trim.Streams(
            *stream("states", config.text_embed_dim),
            *stream("glyph_states", config.text_embed_2_dim),
            stream("vision_states", config.image_embed_dim)[0],
        )
        starts = [c["start_latent"] for c in conditions if "start_latent" in c]
        start = uploaded(torch.stack(starts), self.loaded.device, dtype) if starts else None
        return self.prepare_streams(streams, start)

    @torch.no_grad()
    def prepare_streams(self, streams: trim.Streams, start: Tensor | None = None) -> Prepared:
        """From padded streams, such as diffusers' pipelines make."""
        dit = self.loaded.nets["dit"]
        kinds = dit.cond_type_embed.weight
        context = self._context(streams).to(self.loaded.device)
        streams = context.streams
        text = streams.text
        pooled = text.float().mean(dim=1)
        glyphs = dit.context_embedder_2(streams.glyphs) + kinds[_GLYPH]
        others = torch.cat([glyphs, dit.image_embedder(streams.image) + kinds[_IMAGE]], dim=1)
        if context.valid is not None:
            text_valid, others_valid = context.valid.unsqueeze(-1).split([text.shape[1], others.shape[1]], dim=1)
            text = text.where(text_valid, 0)
            others = others.where(others_valid, 0)
            weights = text_valid if streams.text_mask is None else streams.text_mask.reshape(-1, text.shape[1], 1)
            pooled = (text.float() * weights).sum(dim=1) / weights.sum(dim=1).clamp_min(1e-12)
        return Prepared(text, pooled.to(text.dtype), others, context.valid, start)

    def _context(self, streams: trim.Streams) -> trim.Context:
        if self.reference:
            self.report.not_engaged["trim"] = "it is turned off"
            return trim.masked(streams)
        try:
            context = trim.trimmed(streams)
        except Exception as error:
            self.report.not_engaged["trim"] = f"{error}, so attention ran with a mask over the untouched inputs"
            return trim.masked(streams)
        if context.valid is not None:
            self.report.engaged["trim"] = "no shared padding; a key-only mask where a batch's prompts differ (exact)"
        self.report.engaged.setdefault("trim", "no padding and no attention mask (exact)")
        return context

    def __call__(
        self,
        latent: Tensor,
        sigma: Tensor,
        prepared: Prepared,
        *,
        next_sigma: Tensor | None = None,
        around: AroundBlocks = run_blocks,
    ) -> Tensor:
        dit = self.loaded.nets["dit"]
        dtype = self.loaded.dtype
        batch, channels, frames, height, _ = latent.shape
        x = functional.pad(latent.to(dtype), (0, 0, 0, 0, 0, 0, 0, channels + 1))
        if prepared.start is not None:
            x[:, channels:-1, :1] = prepared.start
            x[:, -1, 0] = 1

        # Timesteps stay in fp32 up to their sinusoids: bf16 would move them by up to 2.
        sinusoids = dit.time_embed.time_proj(sigma.float() * 1000).to(dtype)
        time = dit.time_embed.timestep_embedder(sinusoids)
        if dit.config.use_meanflow:
            target = (sigma if next_sigma is None else next_sigma).float() * 1000
            time = time + dit.time_embed.timestep_embedder_r(dit.time_embed.time_proj_r(target).to(dtype))

        def blocks(tokens: Tensor) -> Tensor:
            text = _refined_text(dit.context_embedder, prepared, sinusoids) + dit.cond_type_embed.weight[_TEXT]
            # Context tokens have no rotary position, so their order is free.
            context = as_stream(torch.cat([text, prepared.others.expand(batch, -1, -1)], dim=1))
            keys = None
            if prepared.valid is not None:
                keys = functional.pad(prepared.valid, (tokens.shape[1], 0), value=True)[:, None, None]
            turns = self._rotary(x, lambda: rotations(*dit.rope(x)))
            for block in dit.transformer_blocks:
                tokens, context = self._call_block(block, tokens, context, time, keys, turns)
            return tokens

        tokens = around(as_stream(dit.x_embedder(x).clone(memory_format=torch.contiguous_format)), blocks)
        velocity = dit.proj_out(_last_norm(dit.norm_out, tokens, time))
        return rearrange(velocity, "b (f h w) c -> b c f h w", f=frames, h=height).float()


def _last_norm(norm: Any, tokens: Tensor, time: Tensor) -> Tensor:
    if time.dtype != torch.float16:
        return norm(tokens, time)
    scale, shift = norm.linear(functional.silu(time)).unsqueeze(1).chunk(2, dim=-1)
    return modulated(norm.norm, tokens, shift, scale)


def _refined_text(refiner: Any, prepared: Prepared, sinusoids: Tensor) -> Tensor:
    batch = len(sinusoids)
    length = prepared.text.shape[1]
    embed = refiner.time_text_embed
    time = embed.timestep_embedder(sinusoids) + embed.text_embedder(prepared.pooled_text)
    text = refiner.proj_in(prepared.text).expand(batch, -1, -1)
    if not length:
        return text
    keys = None
    if prepared.valid is not None:
        keys = prepared.valid[:, None, :length].expand(batch, -1, -1)
        keys = keys | ~keys.any(dim=-1, keepdim=True)  # Some kernels give NaN for a row with no key at all.
    for block in refiner.token_refiner.refiner_blocks:
        text = block(text, time, keys)
    return text
