"""HunyuanVideo 1.5's DiT goes by four sets of names. Each is derived here from diffusers'."""

import re

from ...weights.naming import WeightSlice, rename, renamed

_TENCENT = [
    (r"^x_embedder", "img_in"),
    (r"^time_embed\.timestep_embedder(_r)?", r"time\1_in"),
    (r"^context_embedder\.time_text_embed\.timestep_embedder", "txt_in.t_embedder"),
    (r"^(time_in|time_r_in|txt_in\.t_embedder)\.linear_1", r"\1.mlp.0"),
    (r"^(time_in|time_r_in|txt_in\.t_embedder)\.linear_2", r"\1.mlp.2"),
    (r"^context_embedder\.time_text_embed\.text_embedder", "txt_in.c_embedder"),
    (r"^context_embedder\.proj_in", "txt_in.input_embedder"),
    (r"^context_embedder\.token_refiner\.refiner_blocks", "txt_in.individual_token_refiner.blocks"),
    (r"^context_embedder_2\.norm", "byt5_in.layernorm"),
    (r"^context_embedder_2\.linear_", "byt5_in.fc"),
    (r"^image_embedder\.norm_in", "vision_in.proj.0"),
    (r"^image_embedder\.linear_1", "vision_in.proj.1"),
    (r"^image_embedder\.linear_2", "vision_in.proj.3"),
    (r"^image_embedder\.norm_out", "vision_in.proj.4"),
    (r"^cond_type_embed", "cond_type_embedding"),
    (r"^norm_out", "final_layer.norm_out"),
    (r"norm_out\.linear", "adaLN_modulation.1"),
    (r"^proj_out", "final_layer.linear"),
    (r"^transformer_blocks", "double_blocks"),
    (r"norm1\.linear", "img_mod.linear"),
    (r"norm1_context\.linear", "txt_mod.linear"),
    (r"attn\.to_add_out", "txt_attn_proj"),
    (r"attn\.add_([qkv])_proj", r"txt_attn_\1"),
    (r"attn\.norm_added_([qk])", r"txt_attn_\1_norm"),
    (r"attn\.to_out\.0", "img_attn_proj"),
    (r"attn\.to_([qkv])", r"img_attn_\1"),
    (r"attn\.norm_([qk])", r"img_attn_\1_norm"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"net\.0\.proj", "fc1"),
    (r"net\.2", "fc2"),
    (r"^(txt_in\..*)img_attn", r"\1self_attn"),
    (r"^(txt_in\..*)img_mlp", r"\1mlp"),
]
_HOST = [
    (r"^(time_in|time_r_in|txt_in\.t_embedder)\.mlp\.0", r"\1.in_layer"),
    (r"^(time_in|time_r_in|txt_in\.t_embedder)\.mlp\.2", r"\1.out_layer"),
    (r"c_embedder\.linear_1", "c_embedder.in_layer"),
    (r"c_embedder\.linear_2", "c_embedder.out_layer"),
    (r"_attn_(qkv|proj)", r"_attn.\1"),
    (r"_attn_q_norm", "_attn.norm.query_norm"),
    (r"_attn_k_norm", "_attn.norm.key_norm"),
    (r"_mod\.linear", "_mod.lin"),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.2"),
]


def _fused(key: str, attentions: str) -> WeightSlice:
    name = rename(key, _TENCENT)
    if match := re.search(rf"({attentions})_attn_([qkv])\.", name):
        return WeightSlice(name.replace(match[0], f"{match[1]}_attn_qkv."), "qkv".index(match[2]), 3)
    # The output's modulation is shift then scale in the files, and scale then shift in diffusers.
    return WeightSlice(name, swapped=key.startswith("norm_out."))


def tencent(key: str) -> WeightSlice:
    """Tencent's files, and musubi-tuner's LoRAs: only the text refiner's q, k and v are fused."""
    return _fused(key, "self")


def repackaged(key: str) -> WeightSlice:
    """The files that ComfyUI's workflows use: every q, k and v is fused."""
    return _fused(key, "self|img|txt")


def host(key: str) -> WeightSlice:
    """ComfyUI's own module names: those of its LoRAs, and of the files that it saves."""
    source = repackaged(key)
    return WeightSlice(rename(source.key, _HOST), source.part, source.parts, source.swapped)


def host_with_scales(key: str) -> WeightSlice:
    """As `host`, from versions that call a norm's weight its scale."""
    source = host(key)
    return WeightSlice(
        re.sub(r"(query|key)_norm\.weight", r"\1_norm.scale", source.key), source.part, source.parts, source.swapped
    )


vae = renamed(
    [
        (r"(down|up)_blocks\.(\d+)\.resnets", r"\1.\2.block"),
        (r"(down|up)_blocks\.(\d+)\.(down|up)samplers\.0", r"\1.\2.\3sample"),
        (r"mid_block\.resnets\.0", "mid.block_1"),
        (r"mid_block\.resnets\.1", "mid.block_2"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"to_([qkv])\.", r"\1."),
        (r"conv_shortcut", "nin_shortcut"),
    ]
)
