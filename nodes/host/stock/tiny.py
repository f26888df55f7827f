"""tiny-stock: a small Flux, CLIP-L and TAESD that know coloured shapes, opened by the host's own loaders."""

from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils

from .recipes import ATTACHMENT

FOLDER = Path(__file__).resolve().parents[3] / "assets" / "tiny-stock"
MODEL_FILE, CLIP_FILE, VAE_FILE = "flux.safetensors", "clip_l.safetensors", "taesd.safetensors"

CLIP_CONFIG = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
"""What differs from CLIP-L. The host reads only the number of tokens from the file, so CLIPLoader can't open it."""


def load_tiny_stock(model_options: dict[str, Any] | None = None) -> tuple[Any, Any, Any]:
    """MODEL, CLIP and VAE."""
    model = comfy.sd.load_diffusion_model(str(FOLDER / MODEL_FILE), model_options or {})
    model.set_attachments(ATTACHMENT, "tiny-stock")
    # A copy, since the host writes to it.
    clip = comfy.sd.load_clip([str(FOLDER / CLIP_FILE)], model_options={"model_config": dict(CLIP_CONFIG)})
    vae_path = str(FOLDER / VAE_FILE)
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(vae_path))
    vae.patcher.cached_patcher_init = (comfy.sd.load_vae_patcher, (vae_path, None, None))
    return model, clip, vae
