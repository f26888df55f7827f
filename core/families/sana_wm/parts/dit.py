"""SANA-WM's DiT: how to recognise it and size it from its shapes."""

from typing import Any

from ....accel.quantize import Quantizable
from ....errors import KilnError
from ....model.base import Part
from ....settings.sana_wm import STRIDE
from ....weights.checkpoint import Checkpoint
from ....weights.naming import WeightSlice, renamed
from ....weights.spec import NetworkSpec
from ...shared import DIT_PREFIXES
from ..denoiser import build_dit

_DIT = "SANA-WM DiT"
DIFFUSERS_CLASS = "SanaWMTransformer3DModel"

_TELLTALE = "blocks.0.attn.q_proj_cam.weight"
_UNUSED = r"pos_embed$|y_embedder\.y_embedding$|.*\.recall_gate$"
_PUBLISHED_NAMES = renamed(
    [(r"^t_embedder\.linear_1", "t_embedder.mlp.0"), (r"^t_embedder\.linear_2", "t_embedder.mlp.2")]
)
_AS_PUBLISHED = {
    "patch_size": [1, 1, 1],
    "ffn_type": "GLUMBConvTemp",
    "k_conv_only": True,
    "use_pe": True,
    "y_norm": True,
    "use_chunk_plucker_post_attn": True,
    "chunk_plucker_channels": 6 * STRIDE,
    "pred_sigma": False,
}
"""Options of diffusers' class that no released model changes, and our layers don't follow."""


def _dit_from_file(file: Checkpoint) -> NetworkSpec | None:
    weights = file.find(_TELLTALE, DIT_PREFIXES)
    if weights is None:
        return None
    width, channels, *_ = weights.shape("x_embedder.proj.weight")
    heads = weights.shape("blocks.0.attn.A_log")[0]
    blocks = weights.count("blocks")
    softmax = [index for index in range(blocks) if f"blocks.{index}.attn.conv_k.weight" not in weights]
    config = {
        "in_channels": channels,
        "num_layers": blocks,
        "hidden_size": width,
        "num_attention_heads": heads,
        "linear_head_dim": width // heads,
        "softmax_every_n": softmax[0] + 1 if softmax else 0,
        "conv_kernel_size": weights.shape("blocks.0.attn.conv_k.weight")[2],
        "t_kernel_size": weights.shape("blocks.0.mlp.t_conv.weight")[2],
        "mlp_ratio": weights.shape("blocks.0.mlp.point_conv.conv.weight")[1] / width,
        "caption_channels": weights.shape("y_embedder.y_proj.fc1.weight")[1],
        "chunk_plucker_post_attn_blocks": blocks,
    }
    return _dit_spec(weights, config)


def _dit_spec(weights: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    for option, value in _AS_PUBLISHED.items():
        if config.get(option, value) != value:
            raise KilnError(
                f"{weights.path} sets {option} to {config[option]}, but only {value} is supported: "
                "use a published SANA-WM model."
            )
    naming = _PUBLISHED_NAMES if "t_embedder.mlp.0.weight" in weights else WeightSlice
    return NetworkSpec(_DIT, weights.without(_UNUSED), build_dit, config, naming)


_LARGE_LAYERS = Quantizable(
    r"blocks\.\d+\.(attn\.(qkv|proj|output_gate|\w+_proj_cam)|cross_attn\..*|plucker_proj"
    r"|mlp\.(inverted_conv\.conv|point_conv\.conv|t_conv))"
)
"""Not the gates of the scan, whose error would compound from frame to frame, nor the small depthwise filters."""

DIT = Part(
    _DIT, "denoiser", "transformer", _dit_from_file, _dit_spec, quantizable=_LARGE_LAYERS, block_lists=("blocks",)
)
