"""The optional second stage: LTX-2 renoises each chunk and denoises it again, seeing the first frame and recent ones.

diffusers has this for a finished video. Here it follows the chunks as they come, on diffusers' network and cache.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...model.base import Loaded
from ...progress import Progress, silent
from ...report import Report
from ...settings.sana_wm import CHUNK, FPS
from ..shared import embeddable
from .latents import finite, noise
from .prompt import token_ids

SIGMAS = (0.909375, 0.725, 0.421875, 0.0)
HISTORY = 10
"""Refined latent frames that a chunk sees, beside the first frame."""
TEXT_TOKENS = 1024
SEED_OFFSET = 0x9E3779B9
"""The first stage's own seed would add the very noise that the video was made from."""


@torch.no_grad()
def encode_refiner_prompt(loaded: Loaded, text: str, report: Report | None = None) -> Tensor:
    """[tokens, width] on the CPU. Needs "refiner_text_encoder" and "refiner_connectors"."""
    gemma = loaded.nets["refiner_text_encoder"]
    ids = token_ids(loaded.tokenizers["refiner_tokenizer"], text.strip(), TEXT_TOKENS, "refiner's prompt", report)
    layers = gemma(embeddable(ids, gemma.embed_tokens)[None], output_hidden_states=True, use_cache=False).hidden_states
    # Gemma's positions are relative and it never looks at padding, so the padding can be added afterwards.
    states = functional.pad(torch.stack(layers, dim=3), (0, 0, 0, 0, TEXT_TOKENS - len(ids), 0))
    mask = torch.arange(TEXT_TOKENS, device=states.device)[None] >= TEXT_TOKENS - len(ids)
    return loaded.nets["refiner_connectors"](states, mask.long())[0][0].cpu()


def refine(
    loaded: Loaded, latents: Iterable[Tensor], prompt: Tensor, seed: int, report: Report, progress: Progress = silent
) -> Iterator[Tensor]:
    """Refines consecutive model-space chunks, or a whole video given as one. Frame 0 stays. Needs "refiner"."""
    report.engaged["refiner"] = f"{len(SIGMAS) - 1} steps for every {CHUNK} latent frames"
    refiner = _Refiner(loaded, prompt, torch.Generator().manual_seed(seed ^ SEED_OFFSET))
    for index, latent in enumerate(latents):
        pieces = []
        if index == 0:
            pieces = [latent[:, :, :1]]
            latent = latent[:, :, 1:]
            refiner.begin(pieces[0])
        blocks = [latent[:, :, first : first + CHUNK] for first in range(0, latent.shape[2], CHUNK)]
        for done, block in enumerate(blocks):
            pieces.append(refiner.advance(block, progress, done, len(blocks)))
        yield finite(torch.cat(pieces, dim=2), "refiner")


class _Refiner:
    def __init__(self, loaded: Loaded, prompt: Tensor, generator: torch.Generator) -> None:
        from diffusers.models.transformers.transformer_sana_wm_refiner import SanaWMRefinerKVCache

        self._net = loaded.nets["refiner"]
        self._device = loaded.device
        self._dtype = loaded.dtype
        self._prompt = prompt[None].to(loaded.device, loaded.dtype)
        self._generator = generator
        self._cache = SanaWMRefinerKVCache(len(self._net.transformer_blocks))
        self._done = 0

    def begin(self, first: Tensor) -> None:
        self._velocity(first.to(self._device), 0, "capture_pre_rope")
        for layer in self._cache.layer_caches:
            layer.store_sink(*layer.get_captured_pre_rope())
        self._done = 1

    def advance(self, block: Tensor, progress: Progress, done: int, total: int) -> Tensor:
        # The first frame is placed just before the oldest frame that is still remembered.
        sink = max(0, self._done - HISTORY - 1)
        self._cache.sink_pe = self._rotations(block, range(sink, sink + 1))
        latent = torch.lerp(block, noise(block, block.shape[2], self._generator), SIGMAS[0]).to(self._device)
        for step, (sigma, following) in enumerate(pairwise(SIGMAS)):
            progress("Refining", done * len(SIGMAS) + step, total * len(SIGMAS))
            latent = latent + (following - sigma) * self._velocity(latent, sigma, "inject")
        progress("Refining", (done + 1) * len(SIGMAS) - 1, total * len(SIGMAS))
        self._velocity(latent, 0, "inject_and_capture_post_rope")
        kept = HISTORY * block.shape[3] * block.shape[4]
        for layer in self._cache.layer_caches:
            pairs = [pair for pair in (layer.get_history(), layer.get_captured_post_rope()) if pair]
            layer.store_history(*(torch.cat(tensors, dim=1)[:, -kept:].clone() for tensors in zip(*pairs, strict=True)))
        self._done += block.shape[2]
        return latent.cpu()

    @torch.no_grad()
    def _velocity(self, latent: Tensor, sigma: float, cache_mode: str) -> Tensor:
        timestep = torch.full((1, 1), sigma * self._net.config.timestep_scale_multiplier, device=self._device)
        rotations = self._rotations(latent, range(self._done, self._done + latent.shape[2]))
        tokens = latent.flatten(2).mT.to(self._dtype)
        output = self._net(tokens, self._prompt, timestep, rotations, kv_cache=self._cache, kv_cache_mode=cache_mode)
        return output.sample.mT.reshape(latent.shape).float()

    def _rotations(self, latent: Tensor, frames: range) -> Any:
        return self._net.build_rotary_emb_for_absolute_positions(1, list(frames), *latent.shape[3:], self._device, FPS)
