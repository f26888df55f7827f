"""Anima's four networks: how to recognise each, size it from its shapes and name its keys."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from ...accel.quantize import Quantizable
from ...model.base import Part
from ...weights.checkpoint import Checkpoint
from ...weights.naming import Naming, WeightSlice, rename, renamed
from ...weights.spec import NetworkSpec
from ..shared import DIT_PREFIXES, QWEN_LAYERS, VAE_LAYERS, VAE_PREFIXES, config_beside, qwen_config
from .block import patch_block

DIT = "Anima DiT"
ADAPTER = "Anima text adapter"
QWEN = "Qwen3 text encoder"
VAE = "Qwen-Image VAE"

dit_naming = renamed(
    [
        (r"^patch_embed\.proj", "x_embedder.proj.1"),
        (r"^time_embed\.t_embedder", "t_embedder.1"),
        (r"^time_embed\.norm", "t_embedding_norm"),
        (r"^norm_out\.linear_", "final_layer.adaln_modulation."),
        (r"^proj_out", "final_layer.linear"),
        (r"^transformer_blocks", "blocks"),
        (r"norm1\.linear_", "adaln_modulation_self_attn."),
        (r"norm2\.linear_", "adaln_modulation_cross_attn."),
        (r"norm3\.linear_", "adaln_modulation_mlp."),
        (r"attn1", "self_attn"),
        (r"attn2", "cross_attn"),
        (r"to_([qkv])\.", r"\1_proj."),
        (r"to_out\.0", "output_proj"),
        (r"norm_([qk])\.", r"\1_norm."),
        (r"ff\.net\.0\.proj", "mlp.layer1"),
        (r"ff\.net\.2", "mlp.layer2"),
    ]
)
_VAE_RULES = [
    (r"(resnets|down_blocks|upsamples)(\.\d+)\.norm1", r"\1\2.residual.0"),
    (r"(resnets|down_blocks|upsamples)(\.\d+)\.conv1", r"\1\2.residual.2"),
    (r"(resnets|down_blocks|upsamples)(\.\d+)\.norm2", r"\1\2.residual.3"),
    (r"(resnets|down_blocks|upsamples)(\.\d+)\.conv2", r"\1\2.residual.6"),
    (r"conv_shortcut", "shortcut"),
    (r"down_blocks", "downsamples"),
    (r"mid_block\.resnets\.0", "middle.0"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"),
    (r"conv_in", "conv1"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"^quant_conv", "conv1"),
    (r"^post_quant_conv", "conv2"),
]


def _build_dit(config: Mapping[str, Any]) -> nn.Module:
    """The denoiser appends the all-zero padding mask itself: diffusers' own route needs torchvision."""
    from diffusers import CosmosTransformer3DModel

    channels = config.get("in_channels", 16) + config.get("concat_padding_mask", True)
    # `max_size` only bounds the rotary table, at 2048 px as published.
    changes = {"in_channels": channels, "concat_padding_mask": False, "max_size": (128, 2048, 2048)}
    dit = CosmosTransformer3DModel.from_config({**config, **changes})
    for block in dit.transformer_blocks:
        patch_block(block)
    return dit


def _build_adapter(config: Mapping[str, Any]) -> nn.Module:
    """The denoiser pads the adapter's output itself."""
    from diffusers import AnimaTextConditioner

    return AnimaTextConditioner.from_config({**config, "min_sequence_length": 0})


def _build_qwen(config: Mapping[str, Any]) -> nn.Module:
    from transformers import Qwen3Config, Qwen3Model

    return Qwen3Model(Qwen3Config(**config))


def _build_vae(config: Mapping[str, Any]) -> nn.Module:
    from diffusers import AutoencoderKLQwenImage

    return AutoencoderKLQwenImage.from_config(dict(config))


def _dit_from_file(file: Checkpoint) -> NetworkSpec | None:
    namings: list[Naming] = [dit_naming, WeightSlice]
    for naming in namings:
        if weights := file.find(naming("transformer_blocks.0.norm1.linear_1.weight").key, DIT_PREFIXES):
            weights = weights.without(r"(llm_adapter|pos_embedder)\.|accum_|.*_extra_state$")
            return NetworkSpec(DIT, weights, _build_dit, _dit_config(weights, naming), naming)
    return None


def _dit_config(weights: Checkpoint, naming: Naming) -> dict[str, Any]:
    def shape(layer: str) -> tuple[int, ...]:
        return weights.shape(naming(f"{layer}.weight").key)

    width, patch_values = shape("patch_embed.proj")
    (head_size,) = shape("transformer_blocks.0.attn1.norm_q")
    return {
        "in_channels": patch_values // 4 - 1,
        "out_channels": shape("proj_out")[0] // 4,
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "num_layers": weights.count(naming("transformer_blocks").key),
        "mlp_ratio": shape("transformer_blocks.0.ff.net.0.proj")[0] / width,
        "text_embed_dim": shape("transformer_blocks.0.attn2.to_k")[1],
        "adaln_lora_dim": shape("transformer_blocks.0.norm1.linear_1")[0],
        "rope_scale": (1.0, 4.0, 4.0),
        "extra_pos_embed_type": None,
    }


def _adapter_from_file(file: Checkpoint) -> NetworkSpec | None:
    prefixes = [prefix + "llm_adapter." for prefix in DIT_PREFIXES]
    weights = next((part for prefix in prefixes if (part := file.under(prefix)).tensors), None)
    if weights is None:
        return None
    vocabulary, target = weights.shape("embed.weight")
    width, source = weights.shape("blocks.0.cross_attn.k_proj.weight")
    config = {
        "source_dim": source,
        "target_dim": target,
        "model_dim": width,
        "num_layers": weights.count("blocks"),
        "num_attention_heads": width // weights.shape("blocks.0.cross_attn.q_norm.weight")[0],
        "mlp_ratio": weights.shape("blocks.0.mlp.0.weight")[0] / width,
        "target_vocab_size": vocabulary,
    }
    return NetworkSpec(ADAPTER, weights.without(r"rotary_emb\."), _build_adapter, config)


def _qwen_from_file(file: Checkpoint) -> NetworkSpec | None:
    prefixes = ("model.", "", "text_encoders.qwen3_06b.transformer.model.")
    weights = file.find("layers.0.self_attn.q_norm.weight", prefixes)
    if weights is None:
        return None
    (head_size,) = weights.shape("layers.0.self_attn.q_norm.weight")
    return _qwen_from_folder(weights, qwen_config(weights, head_size) | {"head_dim": head_size})


def _qwen_from_folder(weights: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    weights = weights.find("embed_tokens.weight", ["model."]) or weights
    return NetworkSpec(QWEN, weights.without(r"lm_head\."), _build_qwen, config)


def _vae_from_file(file: Checkpoint) -> NetworkSpec | None:
    if weights := file.find("encoder.downsamples.0.residual.0.gamma", VAE_PREFIXES):
        depth = _vae_depth(weights.count("encoder.downsamples"))
        naming = partial(_vae_naming, depth)
        return NetworkSpec(VAE, weights, _build_vae, _vae_config(weights, naming, depth), naming)
    if weights := file.find("encoder.down_blocks.0.norm1.gamma", VAE_PREFIXES):
        depth = _vae_depth(weights.count("encoder.down_blocks"))
        config = config_beside(weights, "AutoencoderKLQwenImage") or _vae_config(weights, WeightSlice, depth)
        return NetworkSpec(VAE, weights, _build_vae, config)
    return None


def _vae_depth(encoder_blocks: int) -> int:
    """The encoder has four stages of so many blocks, and a resampler between each two."""
    return (encoder_blocks - 3) // 4


def _vae_config(weights: Checkpoint, naming: Naming, depth: int) -> dict[str, Any]:
    widths = [weights.shape(naming(f"encoder.down_blocks.{i * (depth + 1)}.conv1.weight").key)[0] for i in range(4)]
    return {
        "base_dim": widths[0],
        "z_dim": weights.shape(naming("post_quant_conv.weight").key)[0],
        "dim_mult": [width // widths[0] for width in widths],
        "num_res_blocks": depth,
    }


def _vae_naming(depth: int, key: str) -> WeightSlice:
    """The single file numbers the decoder's blocks and upsamplers in one run."""
    if match := re.match(r"decoder\.up_blocks\.(\d+)\.(resnets|upsamplers)\.(\d+)", key):
        place = int(match[3]) if match[2] == "resnets" else depth + 1
        key = f"decoder.upsamples.{int(match[1]) * (depth + 2) + place}{key[match.end() :]}"
    return WeightSlice(rename(key, _VAE_RULES))


PARTS = {
    "dit": Part(
        DIT,
        "denoiser",
        "transformer",
        _dit_from_file,
        lambda weights, config: NetworkSpec(DIT, weights, _build_dit, config),
        (dit_naming, WeightSlice),
        quantizable=Quantizable(r"transformer_blocks\.\d+\.(attn|ff).*", sensitive=r"transformer_blocks\.\d+\.norm.*"),
        block_lists=("transformer_blocks",),
        fp16_safe=True,
    ),
    "adapter": Part(
        ADAPTER,
        "conditioner",
        "text_conditioner",
        _adapter_from_file,
        lambda weights, config: NetworkSpec(ADAPTER, weights, _build_adapter, config),
        [renamed([("^", prefix)]) for prefix in ("llm_adapter.", "text_conditioner.")],
        fp16_safe=True,
    ),
    "text_encoder": Part(
        QWEN,
        "text encoder",
        "text_encoder",
        _qwen_from_file,
        _qwen_from_folder,
        [renamed([("^", prefix)]) for prefix in ("lora_te_", "text_encoders.qwen3_06b.transformer.model.")],
        quantizable=QWEN_LAYERS,
        block_lists=("layers",),
    ),
    "vae": Part(
        VAE,
        "VAE",
        "vae",
        _vae_from_file,
        lambda weights, config: NetworkSpec(VAE, weights, _build_vae, config),
        quantizable=VAE_LAYERS,
    ),
}
