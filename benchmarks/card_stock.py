"""ComfyUI's models at full size, as sparse files of zeros. The shapes come from the host's own classes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import comfy.sd1_clip
import comfy.sdxl_clip
import comfy.supported_models
import comfy.text_encoders.sd3_clip
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from oracles import oracle_json
from stand_in_card import sparse_file

from framekiln.core.settings.stock import StockFiles

Shapes = Mapping[str, Any]
META = torch.device("meta")
FP8 = torch.float8_e4m3fn

# fmt: off
_FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "hidden_size": 3072,
    "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "mlp_ratio": 4.0, "context_in_dim": 4096,
    "vec_in_dim": 768, "axes_dim": [16, 56, 56], "theta": 10_000, "qkv_bias": True, "guidance_embed": True,
    "txt_ids_dims": [],
}
_SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2], "transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10], "context_dim": 2048, "num_classes": "sequential",
    "adm_in_channels": 2816, "use_spatial_transformer": True, "use_linear_in_transformer": True, "legacy": False,
}
_VAE = {
    "double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4],
    "num_res_blocks": 2, "attn_resolutions": [],
}
# fmt: on


def _shapes(net: torch.nn.Module) -> Shapes:
    return {key: list(tensor.shape) for key, tensor in net.state_dict().items()}


def _denoiser(host_class: str, settings: dict[str, Any]) -> Shapes:
    config = getattr(comfy.supported_models, host_class)(settings)
    config.set_inference_dtype(torch.bfloat16, None)
    return _shapes(config.get_model({}, "", device=META).diffusion_model)


def _encoder(host_class: Callable[..., Any]) -> Shapes:
    return _shapes(host_class(device=META).transformer)


def _vae(channels: int) -> Shapes:
    with META:
        return _shapes(AutoencoderKL(ddconfig=_VAE | {"z_channels": channels}, embed_dim=channels))


def stock_files(name: str, folder: Path) -> StockFiles:
    """In the formats that ComfyUI's templates load."""

    def file(stem: str, dtype: torch.dtype, shapes: Shapes) -> Path:
        return sparse_file(folder / f"{stem}.safetensors", [(key, dtype, shape) for key, shape in shapes.items()])

    if name == "qwen_image":
        encoder, vae = (oracle_json(f"layouts/{part}.json")["keys"] for part in ("qwen25_vl_7b", "qwen_image_vae"))
        denoiser = _denoiser("QwenImage", {"image_model": "qwen_image", "in_channels": 64, "num_layers": 60})
        return StockFiles(file(name, FP8, denoiser), (file("qwen", FP8, encoder),), file("vae", torch.bfloat16, vae))
    clip = file("clip_l", torch.float16, _encoder(comfy.sd1_clip.SDClipModel))
    if name == "flux":
        t5 = file("t5xxl", FP8, _encoder(comfy.text_encoders.sd3_clip.T5XXLModel))
        vae = {key: shape for key, shape in _vae(16).items() if "quant_conv" not in key}
        return StockFiles(file(name, FP8, _denoiser("Flux", _FLUX)), (clip, t5), file("vae", torch.float32, vae))
    clips = clip, file("clip_g", torch.float16, _encoder(comfy.sdxl_clip.SDXLClipG))
    return StockFiles(file(name, torch.float16, _denoiser("SDXL", _SDXL)), clips, file("vae", torch.float32, _vae(4)))
