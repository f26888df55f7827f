"""Anima behind the family interface."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...model.base import Family, Footprint, Loaded, Tensors
from ...settings.model import Defaults, VaeOptions
from ...weights.spec import NetworkSpec
from ..shared import TYPICAL_PROMPT, check_statistic, check_widths, embeddable
from . import still
from .denoiser import CONTEXT_ROWS, AnimaDenoiser, folds_padding
from .parts import PARTS
from .prompt import tokenize
from .sd_scripts_cache import SdScriptsCache

_TOKENIZERS = {"tokenizer": "qwen25_tokenizer", "t5_tokenizer": "t5_tokenizer"}
_METADATA = {
    "ss_base_model_version": "anima",
    "ss_network_module": "networks.lora_anima",
    "modelspec.architecture": "anima-preview/lora",
}


class Anima(Family):
    name = "anima"
    title = "Anima"
    diffusers_class = "CosmosTransformer3DModel"
    parts = PARTS
    denoiser_roles = ("dit", "adapter")
    text_roles = ("text_encoder",)
    tokenizers = _TOKENIZERS
    denoiser = AnimaDenoiser
    foreign_cache = SdScriptsCache
    video = False
    lora_layers = r"transformer_blocks\.\d+\.(attn[12]\.to_(q|k|v|out\.0)|ff\.net\.(0\.proj|2))"
    lora_metadata = _METADATA

    def sizes_in_the_host(self, dit: NetworkSpec) -> dict[str, float]:
        width = dit.settings.num_attention_heads * dit.settings.attention_head_dim
        blocks, heads = {2048: (28, 16), 5120: (36, 40)}.get(width, (10, 16))
        return {"num_layers": blocks, "num_attention_heads": heads, "text_embed_dim": 1024, "adaln_lora_dim": 256}

    def defaults(self, dit: NetworkSpec, folder: Path | None) -> Defaults:
        return Defaults(
            resolution=1024,
            width=1024,
            height=1024,
            frames=1,
            steps=30,
            cfg=4.0,
            shift=3.0,
            rank=32,
            learning_rate=2e-5,
            timestep_shift=1.0,
        )

    def check_text(self, tokenizers: Mapping[str, Any], text: str, *, weighted: bool = False) -> None:
        tokenize(tokenizers, text, weighted)

    @torch.no_grad()
    def encode_text(self, loaded: Loaded, text: str, *, weighted: bool = False) -> Tensors:
        qwen_ids, t5_ids, weights = tokenize(loaded.tokenizers, text, weighted)
        encoder = loaded.nets["text_encoder"]
        states = encoder(embeddable(qwen_ids, encoder.embed_tokens)[None], use_cache=False).last_hidden_state[0]
        tensors = {"states": states.cpu(), "t5_ids": torch.tensor(t5_ids, dtype=torch.int32)}
        return tensors | {"t5_weights": torch.tensor(weights)} if weighted else tensors

    def encode_pixels(self, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensor:
        return still.encode(loaded.nets["vae"], pixels.squeeze(2)).unsqueeze(2)

    def decode_pixels(self, loaded: Loaded, raw: Tensor, options: VaeOptions) -> Tensor:
        return still.decode(loaded.nets["vae"], raw.squeeze(2)).unsqueeze(2)

    def latent_statistics(self, vae: NetworkSpec) -> tuple[Tensor, Tensor]:
        return torch.tensor(vae.settings.latents_mean), torch.tensor(vae.settings.latents_std)

    def latent_shape(self, vae: NetworkSpec, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return vae.settings.z_dim, 1, height // 8, width // 8

    def footprint(
        self, dit: NetworkSpec, latent: Sequence[int], start_image: bool, device: torch.device, dtype: torch.dtype
    ) -> Footprint:
        width = dit.settings.num_attention_heads * dit.settings.attention_head_dim
        rows = TYPICAL_PROMPT if folds_padding(device, dtype) else CONTEXT_ROWS
        return Footprint(latent[2] * latent[3] // 4 * width, 2 * rows * width)

    def condition_widths(self, specs: Mapping[str, NetworkSpec]) -> dict[str, int]:
        return {"states": specs["adapter"].settings.source_dim}

    def check_fit(self, specs: Mapping[str, NetworkSpec]) -> None:
        links = [
            ("text_encoder", "hidden_size", "adapter", "source_dim"),
            ("adapter", "target_dim", "dit", "text_embed_dim"),
            ("vae", "z_dim", "dit", "out_channels"),
        ]
        check_widths(specs, links)
        if vae := specs.get("vae"):
            check_statistic(vae, "latents_mean", (vae.settings.z_dim,), positive=False)
            check_statistic(vae, "latents_std", (vae.settings.z_dim,), positive=True)
