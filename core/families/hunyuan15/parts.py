"""HunyuanVideo 1.5's five networks: how to recognise each and size it from its shapes."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...accel.quantize import Quantizable
from ...errors import KilnError
from ...model.base import Part
from ...weights.checkpoint import Checkpoint
from ...weights.naming import Naming, WeightSlice
from ...weights.spec import NetworkSpec
from ..shared import DIT_PREFIXES, QWEN_LAYERS, VAE_LAYERS, VAE_PREFIXES, config_beside, qwen_config
from . import names
from .block import patch_block
from .vae_layers import use_lean_attention

DIT = "HunyuanVideo 1.5 DiT"
VAE = "HunyuanVideo 1.5 VAE"
QWEN = "Qwen2.5-VL text encoder"
BYT5 = "ByT5 glyph encoder"
SIGLIP = "SigLIP vision encoder"

_UNUSED_QWEN_LAYERS = 2
"""The DiT reads the third hidden state from the end, so the last two layers and the norm are never loaded."""
_SUPER_RESOLUTION_CHANNELS = 98


def _build_dit(config: Mapping[str, Any]) -> nn.Module:
    from diffusers import HunyuanVideo15Transformer3DModel

    dit = HunyuanVideo15Transformer3DModel.from_config(dict(config))
    for block in dit.transformer_blocks:
        patch_block(block)
    return dit


def _build_vae(config: Mapping[str, Any]) -> nn.Module:
    from diffusers import AutoencoderKLHunyuanVideo15

    vae = AutoencoderKLHunyuanVideo15.from_config(dict(config))
    use_lean_attention(vae)
    return vae


def _build_qwen(config: Mapping[str, Any]) -> nn.Module:
    """On text alone, Qwen2.5-VL's three-axis rotary embedding is Qwen2's."""
    from transformers import Qwen2Config, Qwen2Model

    qwen = Qwen2Model(Qwen2Config(**config))
    qwen.norm = nn.Identity()
    return qwen


def _build_byt5(config: Mapping[str, Any]) -> nn.Module:
    from transformers import T5Config, T5EncoderModel

    byt5 = T5EncoderModel(T5Config(**config))
    del byt5.shared  # The same table as encoder.embed_tokens.
    return byt5


def _build_siglip(config: Mapping[str, Any]) -> nn.Module:
    from transformers import SiglipVisionConfig, SiglipVisionModel

    # The epsilon is the host's; the published config has 1e-6.
    return SiglipVisionModel(SiglipVisionConfig(**{**config, "layer_norm_eps": 1e-5, "vision_use_head": False}))


def _dit_from_file(file: Checkpoint) -> NetworkSpec | None:
    namings: list[Naming] = [names.repackaged, names.tencent, names.host, names.host_with_scales, WeightSlice]
    telltales = [
        "image_embedder.norm_in.weight",
        *(f"transformer_blocks.0.attn.{n}.weight" for n in ("to_q", "norm_q")),
    ]
    for naming in namings:
        weights = file.find(naming(telltales[0]).key, DIT_PREFIXES)
        if weights and all(naming(key).key in weights for key in telltales):
            return _dit_spec(weights, _dit_config(weights, naming), naming)
    return None


def _dit_config(weights: Checkpoint, naming: Naming) -> dict[str, Any]:
    def shape(layer: str) -> tuple[int, ...]:
        return weights.shape(naming(f"{layer}.weight").key)

    def count(blocks: str) -> int:
        return weights.count(naming(f"{blocks}.0").key.removesuffix(".0"))

    width, channels, *_ = shape("x_embedder.proj")
    (head_size,) = shape("transformer_blocks.0.attn.norm_q")
    return {
        "in_channels": channels,
        "out_channels": shape("proj_out")[0],
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "num_layers": count("transformer_blocks"),
        "num_refiner_layers": count("context_embedder.token_refiner.refiner_blocks"),
        "mlp_ratio": shape("transformer_blocks.0.ff.net.0.proj")[0] / width,
        "text_embed_dim": shape("context_embedder.proj_in")[1],
        "text_embed_2_dim": shape("context_embedder_2.norm")[0],
        "image_embed_dim": shape("image_embedder.norm_in")[0],
        "use_meanflow": naming("time_embed.timestep_embedder_r.linear_1.weight").key in weights,
    }


def _dit_spec(weights: Checkpoint, config: dict[str, Any], naming: Naming = WeightSlice) -> NetworkSpec:
    if config.get("in_channels") == _SUPER_RESOLUTION_CHANNELS:
        raise KilnError(
            f"{weights.path} is a HunyuanVideo 1.5 super-resolution model, which Framekiln does not run: "
            "choose a text-to-video or image-to-video file."
        )
    return NetworkSpec(DIT, weights, _build_dit, config, naming)


def _vae_from_file(file: Checkpoint) -> NetworkSpec | None:
    namings: list[Naming] = [names.vae, WeightSlice]
    for naming in namings:
        weights = file.find(naming("encoder.down_blocks.0.downsamplers.0.conv.conv.weight").key, VAE_PREFIXES)
        if weights and "encoder.norm_out.gamma" in weights:
            own = config_beside(weights, "AutoencoderKLHunyuanVideo15") if naming is WeightSlice else None
            config = own or _vae_config(weights, naming)
            return NetworkSpec(VAE, weights.without(r".*\.temb_proj\."), _build_vae, config, naming)
    return None


def _vae_config(weights: Checkpoint, naming: Naming) -> dict[str, Any]:
    first_stage = naming("decoder.up_blocks.0.resnets").key
    stages = weights.count(first_stage.partition(".0.")[0])
    widths = [weights.shape(naming(f"decoder.up_blocks.{i}.resnets.0.norm1.gamma").key)[0] for i in range(stages)]
    return {
        "latent_channels": weights.shape("decoder.conv_in.conv.weight")[1],
        "block_out_channels": widths[::-1],
        "layers_per_block": weights.count(first_stage) - 1,
    }


def _find_qwen(file: Checkpoint) -> Checkpoint | None:
    prefixes = ("model.", "", "language_model.", "model.language_model.", "text_encoders.qwen25_7b.transformer.model.")
    return file.find("layers.0.self_attn.q_proj.bias", prefixes)


def _qwen_from_file(file: Checkpoint) -> NetworkSpec | None:
    weights = _find_qwen(file)
    return _qwen_spec(weights, 128) if weights else None


def _qwen_from_folder(file: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    text = config.get("text_config") or config
    head_size = text.get("hidden_size", 3584) // text.get("num_attention_heads", 28)
    return _qwen_spec(_find_qwen(file) or file, head_size)


def _qwen_spec(weights: Checkpoint, head_size: int) -> NetworkSpec:
    config = qwen_config(weights, head_size)
    config["num_hidden_layers"] -= _UNUSED_QWEN_LAYERS
    unused = "|".join(str(config["num_hidden_layers"] + i) for i in range(_UNUSED_QWEN_LAYERS))
    return NetworkSpec(QWEN, weights.without(rf"(visual|lm_head|norm|layers\.({unused}))\."), _build_qwen, config)


def _byt5_from_file(file: Checkpoint) -> NetworkSpec | None:
    attention = "encoder.block.0.layer.0.SelfAttention"
    weights = file.find(f"{attention}.relative_attention_bias.weight", ("", "text_encoders.byt5_small.transformer."))
    if weights is None:
        return None
    buckets, heads = weights.shape(f"{attention}.relative_attention_bias.weight")
    inner, width = weights.shape(f"{attention}.q.weight")
    config = {
        "vocab_size": weights.shape(_byt5_table(weights))[0],
        "d_model": width,
        "d_kv": inner // heads,
        "d_ff": weights.shape("encoder.block.0.layer.1.DenseReluDense.wi_0.weight")[0],
        "num_heads": heads,
        "num_layers": weights.count("encoder.block"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }
    return _byt5_spec(weights, config)


def _byt5_table(weights: Checkpoint) -> str:
    return "shared.weight" if "shared.weight" in weights else "encoder.embed_tokens.weight"


def _byt5_spec(weights: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    table = _byt5_table(weights)
    weights = weights.without(r"encoder\.embed_tokens\.") if table == "shared.weight" else weights
    return NetworkSpec(
        BYT5, weights, _build_byt5, config, lambda key: WeightSlice(table if "embed_tokens" in key else key)
    )


def _siglip_from_file(file: Checkpoint) -> NetworkSpec | None:
    weights = file.find("embeddings.patch_embedding.bias", ("vision_model.", ""))
    if weights is None:
        return None
    width, _, patch, _ = weights.shape("embeddings.patch_embedding.weight")
    side = math.isqrt(weights.shape("embeddings.position_embedding.weight")[0]) * patch
    config = {
        "hidden_size": width,
        "intermediate_size": weights.shape("encoder.layers.0.mlp.fc1.weight")[0],
        "num_hidden_layers": weights.count("encoder.layers"),
        # No shape gives the heads or the picture's side. The published tower has 16, and takes 384 px for 27 patches.
        "num_attention_heads": 16,
        "image_size": 384 if side == 378 else side,
        "patch_size": patch,
    }
    return _siglip_spec(weights, config)


def _siglip_spec(file: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    weights = (file.find("embeddings.patch_embedding.bias", ["vision_model."]) or file).without(r"head\.")
    return NetworkSpec(
        SIGLIP, weights, _build_siglip, config, lambda key: WeightSlice(key.removeprefix("vision_model."))
    )


_DIT_LAYERS = Quantizable(
    r"transformer_blocks\.\d+\.(attn\.to_(q|k|v|out)|ff\.).*",
    sensitive=r"transformer_blocks\.\d+\.(norm1|attn\.(add_|to_add)|ff_context).*|context_embedder\.token_refiner.*",
)

PARTS = {
    "dit": Part(
        DIT,
        "denoiser",
        "transformer",
        _dit_from_file,
        _dit_spec,
        (names.host, names.repackaged, names.tencent, WeightSlice),
        quantizable=_DIT_LAYERS,
        block_lists=("transformer_blocks",),
        fp16_safe=True,
    ),
    "text_encoder": Part(
        QWEN,
        "text encoder",
        "text_encoder",
        _qwen_from_file,
        _qwen_from_folder,
        quantizable=QWEN_LAYERS,
        block_lists=("layers",),
    ),
    "glyph_encoder": Part(BYT5, "text encoder", "text_encoder_2", _byt5_from_file, _byt5_spec),
    "vision_encoder": Part(SIGLIP, "vision encoder", "image_encoder", _siglip_from_file, _siglip_spec),
    "vae": Part(
        VAE,
        "VAE",
        "vae",
        _vae_from_file,
        lambda weights, config: NetworkSpec(VAE, weights, _build_vae, config),
        quantizable=VAE_LAYERS,
    ),
}
