"""Telling a model by its layers' names, and ComfyUI's names for the layers that other trainers call otherwise.

A model without a row can be exported, inspected, and merged from files that name its layers alike.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..weights.naming import Rules, rename


@dataclass(frozen=True)
class Place:
    """Where a module lies in one of the host's layers, whose rows are `parts` equal ranges."""

    flat: str
    first: int = 0
    span: int = 1
    parts: int = 1
    swapped: bool = False
    """The two halves of the rows change places."""


@dataclass(frozen=True)
class Architecture:
    title: str
    telltale: str
    """Matches the start of a flat name that no later row's model has."""
    renames: Rules = ()
    """From other trainers' flat names to the host's. What follows an @ says which of the host's rows are meant."""
    models: tuple[tuple[str, str, int | None], ...] = ()
    """Those that can be told apart: a title, a pattern for a layer, and how many inputs that layer has."""
    variant_of: str = ""
    """The title of a row that a LoRA for this model also fits, if it has too few layers to tell."""

    @property
    def family(self) -> str:
        return self.variant_of or self.title

    def place(self, flat: str, shape: tuple[int, int]) -> Place:
        name, _, rows = rename(flat, self.renames).partition("@")
        parts = 7 if name.endswith("linear1") else 3  # q, k and v, and an MLP four times as wide.
        if rows in ("q", "k", "v"):
            return Place(name, "qkv".index(rows), 1, parts)
        if rows == "qkv":
            return Place(name, 0, 3, parts)
        if rows == "mlp":
            return Place(name, 3, 4, parts)
        # A modulation of shift and scale alone has them in the other order.
        return Place(name, swapped=rows == "swap" or (rows == "swap_if_two" and shape[0] == 2 * shape[1]))

    def model(self, inputs: Mapping[str, int]) -> str:
        for title, pattern, size in self.models:
            if any(re.search(pattern, flat) and size in (None, own) for flat, own in inputs.items()):
                return title
        return self.title


def _unet(lowest_upsampler: int) -> Rules:
    """For two residual blocks to a level, as in all of Stable Diffusion."""
    levels = [(level, index) for level in range(4) for index in range(3)]
    return [
        (r"_processor_to_", "_to_"),
        (r"_to_out$", "_to_out_0"),
        (r"(resnets_\d)_norm1$", r"\1_in_layers_0"),
        (r"(resnets_\d)_conv1$", r"\1_in_layers_2"),
        (r"(resnets_\d)_time_emb_proj$", r"\1_emb_layers_1"),
        (r"(resnets_\d)_norm2$", r"\1_out_layers_0"),
        (r"(resnets_\d)_conv2$", r"\1_out_layers_3"),
        (r"(resnets_\d)_conv_shortcut$", r"\1_skip_connection"),
        *(
            (f"^{side}_blocks_{level}_{kind}_{index}", f"{stack}_{first + 3 * level + index}_{member}")
            for side, stack, first in (("down", "input_blocks", 1), ("up", "output_blocks", 0))
            for member, kind in enumerate(("resnets", "attentions"))
            for level, index in levels
        ),
        *((f"^down_blocks_{level}_downsamplers_0_conv", f"input_blocks_{3 * level + 3}_0_op") for level in range(3)),
        ("^up_blocks_0_upsamplers_0", f"output_blocks_2_{lowest_upsampler}"),
        ("^up_blocks_1_upsamplers_0", "output_blocks_5_2"),
        ("^up_blocks_2_upsamplers_0", "output_blocks_8_2"),
        ("^mid_block_resnets_0", "middle_block_0"),
        ("^mid_block_attentions_0", "middle_block_1"),
        ("^mid_block_resnets_1", "middle_block_2"),
        ("^conv_in$", "input_blocks_0_0"),
        ("^conv_norm_out$", "out_0"),
        ("^conv_out$", "out_2"),
        ("^time_embedding_linear_", "time_embed_linear_"),
        ("^(add|class)_embedding_linear_", "label_emb_0_linear_"),
        ("_linear_1$", "_0"),
        ("_linear_2$", "_2"),
    ]


_HEAD = [("^proj_out$", "final_layer_linear"), ("^norm_out_linear$", "final_layer_adaLN_modulation_1@swap")]
_FLUX = [
    ("linear1_qkv$", "linear1@qkv"),
    (r"^single_transformer_blocks_(\d+)_attn_to_([qkv])$", r"single_blocks_\1_linear1@\2"),
    (r"^single_transformer_blocks_(\d+)_proj_mlp$", r"single_blocks_\1_linear1@mlp"),
    (r"^single_transformer_blocks_(\d+)_attn_to_qkv_mlp_proj$", r"single_blocks_\1_linear1"),
    (r"^single_transformer_blocks_(\d+)_(proj|attn_to)_out$", r"single_blocks_\1_linear2"),
    (r"^single_transformer_blocks_(\d+)_norm_linear$", r"single_blocks_\1_modulation_lin"),
    (r"^single_transformer_blocks_(\d+)_attn_norm_", r"single_blocks_\1_norm_"),
    (r"^transformer_blocks_(\d+)_ff_context", r"double_blocks_\1_txt_mlp"),
    (r"^transformer_blocks_(\d+)_ff", r"double_blocks_\1_img_mlp"),
    (r"^transformer_blocks_(\d+)_norm1_context", r"double_blocks_\1_txt_mod"),
    (r"^transformer_blocks_(\d+)_norm1", r"double_blocks_\1_img_mod"),
    (r"^transformer_blocks_(\d+)_attn(?=.*_add)", r"double_blocks_\1_txt_attn"),
    (r"^transformer_blocks_(\d+)_attn", r"double_blocks_\1_img_attn"),
    (r"(img|txt)_attn_(?:to_|add_)?([qkv])(?:_proj)?$", r"\1_attn_qkv@\2"),
    (r"(img|txt)_attn_to_(add_out|out_0)$", r"\1_attn_proj"),
    (r"_(norm_(added_)?q|q_norm)$", "_norm_query_norm"),
    (r"_(norm_(added_)?k|k_norm)$", "_norm_key_norm"),
    (r"mlp_(net_0_proj|linear_in|fc1)$", "mlp_0"),
    (r"mlp_(net_2|linear_out|fc2)$", "mlp_2"),
    (r"(mod|modulation)_linear$", r"\1_lin"),
    (r"^time_text_embed_timestep_embedder", "time_in"),
    (r"^time_text_embed_text_embedder", "vector_in"),
    (r"^time_text_embed_guidance_embedder", "guidance_in"),
    (r"(_in|_[tc]_embedder)_(linear_1|mlp_0)$", r"\1_in_layer"),
    (r"(_in|_[tc]_embedder)_(linear_2|mlp_2)$", r"\1_out_layer"),
    ("^x_embedder$", "img_in"),
    ("^x_embedder_proj$", "img_in_proj"),
    ("^context_embedder$", "txt_in"),
    *_HEAD,
]
_SD3 = [
    (r"^transformer_blocks_(\d+)(?=.*_(add|context))", r"joint_blocks_\1_context_block"),
    (r"^transformer_blocks_(\d+)", r"joint_blocks_\1_x_block"),
    (r"_(?:to|add)_([qkv])(?:_proj)?$", r"_qkv@\1"),
    (r"_to_(add_out|out_0)$", "_proj"),
    (r"_norm_(?:added_)?([qk])$", r"_ln_\1"),
    (r"_ff(_context)?_net_0_proj$", "_mlp_fc1"),
    (r"_ff(_context)?_net_2$", "_mlp_fc2"),
    (r"_norm1(_context)?_linear$", "_adaLN_modulation_1@swap_if_two"),
    ("^time_text_embed_timestep_embedder", "t_embedder"),
    ("^time_text_embed_text_embedder", "y_embedder"),
    ("_embedder_linear_1$", "_embedder_mlp_0"),
    ("_embedder_linear_2$", "_embedder_mlp_2"),
    ("^pos_embed_proj$", "x_embedder_proj"),
    *_HEAD,
]
_Z_IMAGE = [
    (r"attention_to_([qkv])$", r"attention_qkv@\1"),
    (r"attention_to_out_0$", "attention_out"),
    (r"attention_norm_([qk])$", r"attention_\1_norm"),
    (r"^all_(final_layer|x_embedder)_2-1", r"\1"),
]
_KREA = [
    ("^transformer_blocks", "blocks"),
    ("^text_fusion", "txtfusion"),
    (r"attn_to_([qkv])$", r"attn_w\1"),
    (r"attn_to_out(_0)?$", "attn_wo"),
    ("attn_to_gate$", "attn_gate"),
    ("_ff_", "_mlp_"),
    ("^img_in$", "first"),
    ("^time_embed_linear_1$", "tmlp_0"),
    ("^time_embed_linear_2$", "tmlp_2"),
    ("^time_mod_proj$", "tproj_1"),
    ("^txt_in_linear_1$", "txtmlp_1"),
    ("^txt_in_linear_2$", "txtmlp_3"),
    ("^final_layer_linear$", "last_linear"),
]
_TWO_ATTENTIONS = [("^transformer_blocks", "blocks"), ("_attn1_", "_self_attn_"), ("_attn2_", "_cross_attn_")]
_WAN = [
    *_TWO_ATTENTIONS,
    (r"_to_([qkv])$", r"_\1"),
    (r"_to_out_0$", "_o"),
    (r"_add_([kv])_proj$", r"_\1_img"),
    (r"_ffn_net_(\d)(_proj)?$", r"_ffn_\1"),
]
_ANIMA = [
    *_TWO_ATTENTIONS,
    (r"_to_([qkv])$", r"_\1_proj"),
    (r"_to_out_0$", "_output_proj"),
    (r"_ff_net_0_proj$", "_mlp_layer1"),
    (r"_ff_net_2$", "_mlp_layer2"),
    (r"_norm1_linear_", "_adaln_modulation_self_attn_"),
    (r"_norm2_linear_", "_adaln_modulation_cross_attn_"),
    (r"_norm3_linear_", "_adaln_modulation_mlp_"),
]

_UNET = r"(input|output)_blocks_|middle_block_|(down|up)_blocks_\d_(attentions|resnets)|mid_block_"
_XL_ONLY = r"(up_blocks_0_attentions|output_blocks_[012]_1_(transformer|proj)|output_blocks_2_2)"
_TEXT_KEYS = "attn2_(processor_)?to_k$"
_IMAGE_ATTENTION = r"^(double|transformer)_blocks_\d+_(img_)?attn"

ARCHITECTURES = (
    Architecture("SDXL", _XL_ONLY, _unet(2), variant_of="Stable Diffusion"),
    Architecture(
        "Stable Diffusion",
        _UNET,
        _unet(1),
        (("SD 1.5", _TEXT_KEYS, 768), ("SD 2", _TEXT_KEYS, 1024), ("SDXL", _TEXT_KEYS, 2048)),
    ),
    Architecture("SD 3", "joint_blocks_", _SD3),
    Architecture("AuraFlow", "joint_transformer_blocks_"),
    Architecture(
        "Flux, Chroma or HunyuanVideo",
        r"(double|single|single_transformer)_blocks_",
        _FLUX,
        (
            ("HunyuanVideo 1.5", _IMAGE_ATTENTION, 2048),
            ("Flux.2 Klein 9B", _IMAGE_ATTENTION, 4096),
            ("Flux.2 dev", _IMAGE_ATTENTION, 6144),
            ("Flux.2 Klein 4B", "img_mlp_2$", 9216),
        ),
    ),
    Architecture("Qwen-Image or MageFlow", r"transformer_blocks_(\d+_(img|txt)_(mlp|mod)|5[4-9]_attn_add)"),
    Architecture("Krea 2", r"blocks_\d+_attn_w[qkvo]$|te?xt_?fusion|transformer_blocks_\d+_(attn_to|ff)_gate$", _KREA),
    Architecture("Z-Image or Lumina 2", r"layers_\d+_attention_", _Z_IMAGE, (("Ideogram 4", "_attention_o$", None),)),
    Architecture(
        "Wan",
        r"(vace_)?blocks_\d+_((self|cross)_attn_[qkvo]$|ffn_|attn[12]_to_)",
        _WAN,
        tuple(
            (f"Wan {size}", "attn1?_(to_)?q$", width) for size, width in (("1.3B", 1536), ("5B", 3072), ("14B", 5120))
        ),
    ),
    Architecture("Anima or Cosmos Predict2", r"blocks_\d+_((self|cross)_attn_(\w|output)_proj|mlp_layer\d)$", _ANIMA),
    Architecture("LTX-2", r"transformer_blocks_\d+_audio_"),
    Architecture("Boogu", r"(double|single)_stream_layers_"),
    Architecture("CogVideoX", r"blocks_\d+_(attn_out|ff_proj)$"),
)
"""The first row that fits counts."""


def recognise(inputs: Mapping[str, int]) -> Architecture | None:
    """`inputs` holds the number of inputs of each of a diffusion model's layers, by its flat name."""
    return next((row for row in ARCHITECTURES if any(re.match(row.telltale, flat) for flat in inputs)), None)
