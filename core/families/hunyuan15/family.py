"""HunyuanVideo 1.5 behind the family interface."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...model.base import Family, Footprint, Loaded, Tensors
from ...model.vae_memory import VaeWork
from ...settings.model import Defaults, VaeOptions
from ...weights.checkpoint import read_config
from ...weights.spec import NetworkSpec
from ..shared import TYPICAL_PROMPT, check_statistic, check_widths, embeddable
from . import along_time, prompt, vision
from .denoiser import Hunyuan15Denoiser
from .musubi_cache import MusubiCache
from .parts import PARTS

_VISION_TOKENS = 729
_TOKENIZERS = {"tokenizer": "qwen25_tokenizer"}
_METADATA = {
    "ss_base_model_version": "hunyuan_video_1_5",
    "ss_network_module": "networks.lora_hv_1_5",
    "modelspec.architecture": "hunyuan-video-1.5/lora",
}


class Hunyuan15(Family):
    name = "hunyuan15"
    title = "HunyuanVideo 1.5"
    diffusers_class = "HunyuanVideo15Transformer3DModel"
    parts = PARTS
    denoiser_roles = ("dit",)
    text_roles = ("text_encoder", "glyph_encoder")
    start_roles = ("vae", "vision_encoder")
    tokenizers = _TOKENIZERS
    denoiser = Hunyuan15Denoiser
    foreign_cache = MusubiCache
    video = True
    lora_layers = (
        r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)"
        r"|ff(_context)?\.net\.(0\.proj|2)|norm1(_context)?\.linear)"
    )
    lora_metadata = _METADATA

    def sizes_in_the_host(self, dit: NetworkSpec) -> dict[str, float]:
        return {"attention_head_dim": 128, "mlp_ratio": 4, "num_refiner_layers": 2}

    def defaults(self, dit: NetworkSpec, folder: Path | None) -> Defaults:
        """No tensor tells a file's resolution or whether it is CFG-distilled, so its name or its folder has to."""
        name = _telling_name(folder or dit.checkpoint.path)
        meanflow = bool(dit.config.get("use_meanflow"))
        large = "720p" in name
        cfg = 1.0 if meanflow or "distill" in name else 6.0
        shift = (7.0 if "i2v" in name else 9.0) if large else 5.0
        return Defaults(
            resolution=640,
            width=1280 if large else 848,
            height=720 if large else 480,
            frames=121,
            clip_frames=33,
            steps=12 if meanflow else 50,
            cfg=_configured(folder, "guider/guider_config.json", "guidance_scale", cfg),
            shift=_configured(folder, "scheduler/scheduler_config.json", "shift", shift),
            rank=32,
            alpha=1.0,
            learning_rate=1e-4,
            timestep_shift=2.0,
            vae_tile=256,
        )

    def check_text(self, tokenizers: Mapping[str, Any], text: str, *, weighted: bool = False) -> None:
        prompt.token_ids(tokenizers["tokenizer"], text)
        prompt.glyph_ids(text)

    @torch.no_grad()
    def encode_text(self, loaded: Loaded, text: str, *, weighted: bool = False) -> Tensors:
        """This model has no prompt weights: brackets are always literal."""
        qwen = loaded.nets["text_encoder"]
        byt5 = loaded.nets["glyph_encoder"]
        ids, template = prompt.token_ids(loaded.tokenizers["tokenizer"], text)
        glyphs = prompt.glyph_ids(text)
        states = qwen(embeddable(ids, qwen.embed_tokens)[None], use_cache=False).last_hidden_state
        tensors = {"states": states[0, template:].cpu(), "ids": torch.tensor(ids[template:], dtype=torch.int32)}
        if glyphs:
            tensors["glyph_states"] = (
                byt5(embeddable(glyphs, byt5.encoder.embed_tokens)[None]).last_hidden_state[0].cpu()
            )
        return tensors

    def encode_pixels(self, loaded: Loaded, pixels: Tensor, options: VaeOptions) -> Tensor:
        return along_time.encode(loaded.nets["vae"].encoder, pixels, options.patch_convolutions)

    def decode_pixels(self, loaded: Loaded, raw: Tensor, options: VaeOptions) -> Tensor:
        return along_time.decode(loaded.nets["vae"].decoder, raw, options.patch_convolutions)

    def vae_values(self, vae: NetworkSpec, work: VaeWork) -> int:
        return along_time.values_at_work(vae.skeleton, work)

    @torch.no_grad()
    def encode_start(self, loaded: Loaded, frame: Tensor, latent: Tensor) -> Tensors:
        siglip = loaded.nets["vision_encoder"]
        pixels = vision.preprocess(frame, siglip.config.image_size).to(loaded.device, loaded.dtype)
        return {"start_latent": latent[0], "vision_states": siglip(pixels).last_hidden_state[0].cpu()}

    def latent_statistics(self, vae: NetworkSpec) -> tuple[Tensor, Tensor]:
        return torch.zeros(1), torch.tensor([1 / vae.settings.scaling_factor])

    def latent_shape(self, vae: NetworkSpec, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return vae.settings.latent_channels, (frames - 1) // 4 + 1, height // 16, width // 16

    def footprint(
        self, dit: NetworkSpec, latent: Sequence[int], start_image: bool, device: torch.device, dtype: torch.dtype
    ) -> Footprint:
        width = dit.settings.num_attention_heads * dit.settings.attention_head_dim
        return Footprint((math.prod(latent[1:]) + TYPICAL_PROMPT + _VISION_TOKENS * start_image) * width)

    def condition_widths(self, specs: Mapping[str, NetworkSpec]) -> dict[str, int]:
        dit = specs["dit"].settings
        return {
            "states": dit.text_embed_dim,
            "glyph_states": dit.text_embed_2_dim,
            "vision_states": dit.image_embed_dim,
        }

    def check_fit(self, specs: Mapping[str, NetworkSpec]) -> None:
        links = [
            ("text_encoder", "hidden_size", "dit", "text_embed_dim"),
            ("glyph_encoder", "d_model", "dit", "text_embed_2_dim"),
            ("vision_encoder", "hidden_size", "dit", "image_embed_dim"),
            ("vae", "latent_channels", "dit", "out_channels"),
        ]
        check_widths(specs, links)
        if vae := specs.get("vae"):
            check_statistic(vae, "scaling_factor", (), positive=True)


def _telling_name(path: Path) -> str:
    """The name as given, or else that of what it links to. Hugging Face's cache links to files named by a hash."""
    while not re.search(r"480p|720p|[it]2v|distill", name := path.name.lower()):
        if not path.is_symlink():
            return path.resolve().name.lower()
        path = path.parent / path.readlink()
    return name


def _configured(folder: Path | None, file: str, key: str, fallback: float) -> float:
    value = read_config(folder / file).get(key) if folder and (folder / file).is_file() else None
    return float(value) if isinstance(value, int | float) else fallback
