"""Tiny random models of the host's own classes, and its own sampler. Runs in the host's environment."""

import importlib.util
import sys
from pathlib import Path

import comfy.cli_args
import torch

comfy.cli_args.args.cpu = True

import comfy.model_patcher  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.supported_models  # noqa: E402

# As the host loads a pack: by its path, under a name of the host's choosing.
_spec = importlib.util.spec_from_file_location("pack", Path(__file__).resolve().parents[3] / "__init__.py")
sys.modules["pack"] = importlib.util.module_from_spec(_spec)

TEXT = 32
_DOUBLE = {
    "hidden_size": 32,
    "mlp_ratio": 2.0,
    "num_heads": 2,
    "depth": 2,
    "axes_dim": [4, 6, 6],
    "theta": 256,
    "qkv_bias": True,
    "context_in_dim": TEXT,
    "guidance_embed": False,
    "vec_in_dim": None,
}
FAMILIES = {
    "Anima": (
        {
            "image_model": "anima",
            "max_img_h": 240,
            "max_img_w": 240,
            "max_frames": 128,
            "in_channels": 16,
            "out_channels": 16,
            "patch_spatial": 2,
            "patch_temporal": 1,
            "model_channels": 96,
            "crossattn_emb_channels": TEXT,
            "pos_emb_cls": "rope3d",
            "use_adaln_lora": True,
            "adaln_lora_dim": 8,
            "num_heads": 2,
            "num_blocks": 2,
        },
        (16, 1, 4, 4),
    ),
    "HunyuanVideo15": (
        _DOUBLE
        | {
            "image_model": "hunyuan_video",
            "in_channels": 65,
            "out_channels": 32,
            "patch_size": [1, 1, 1],
            "depth_single_blocks": 0,
            "byt5": False,
            "meanflow": False,
            "meanflow_sum": True,
            "use_cond_type_embedding": True,
            "vision_in_dim": 8,
        },
        (32, 2, 2, 2),
    ),
    "WAN21_T2V": (
        {
            "image_model": "wan2.1",
            "model_type": "t2v",
            "in_dim": 16,
            "out_dim": 16,
            "dim": 48,
            "ffn_dim": 64,
            "text_dim": TEXT,
            "num_heads": 2,
            "num_layers": 2,
        },
        (16, 2, 4, 4),
    ),
    "Flux": (
        _DOUBLE
        | {
            "image_model": "flux",
            "in_channels": 16,
            "out_channels": 16,
            "patch_size": 2,
            "depth_single_blocks": 1,
            "txt_ids_dims": [],
        },
        (16, 4, 4),
    ),
    "QwenImage": (
        {
            "image_model": "qwen_image",
            "num_layers": 2,
            "attention_head_dim": 16,
            "num_attention_heads": 2,
            "joint_attention_dim": TEXT,
            "axes_dims_rope": (4, 6, 6),
        },
        (16, 1, 4, 4),
    ),
}


def build(family, seed=0):
    config = getattr(comfy.supported_models, family)(dict(FAMILIES[family][0]))
    config.set_inference_dtype(torch.float32, None)
    real, generator = config.get_model({}, "", device=torch.device("cpu")), torch.Generator().manual_seed(seed)
    if hasattr(real.diffusion_model, "llm_adapter"):
        del real.diffusion_model.llm_adapter  # Fixed at 135M values, and unused without T5 ids.
    for parameter in real.diffusion_model.parameters():
        spread = 0.5 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.3
        parameter.data = torch.randn(parameter.shape, generator=generator) * spread
    return comfy.model_patcher.ModelPatcher(real, torch.device("cpu"), torch.device("cpu"))


def prompt(seed, length=5, **options):
    return [
        [torch.randn(1, length, TEXT, generator=torch.Generator().manual_seed(seed)), {"pooled_output": None} | options]
    ]


@torch.inference_mode()
def ksample(
    model, steps=12, cfg=3.0, sampler="euler", batch=1, positive=None, negative=None, scale=1, latent=None, **more
):
    *lead, height, width = FAMILIES[type(model.model.model_config).__name__][1]
    noise = torch.randn(batch, *lead, height * scale, width * scale, generator=torch.Generator().manual_seed(1))
    conditions = (positive or prompt(1), negative or prompt(2))
    scheduler, start = more.pop("scheduler", "simple"), torch.zeros_like(noise) if latent is None else latent
    noise *= more.pop("noisy", True)
    return comfy.sample.sample(
        model, noise, steps, cfg, sampler, scheduler, *conditions, start, disable_pbar=True, seed=1, **more
    )
