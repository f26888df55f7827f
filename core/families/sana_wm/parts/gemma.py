"""The two text encoders: Gemma-2 for the DiT, and Gemma-3 for the refiner."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn

from ....errors import KilnError
from ....model.base import Part
from ....weights.checkpoint import Checkpoint
from ....weights.spec import NetworkSpec
from ...shared import QWEN_LAYERS, qwen_config

_GEMMA2 = "Gemma-2 text encoder"
_GEMMA3 = "Gemma-3 text encoder of the refiner"
_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.", "language_model.")
_ANY_GEMMA = "layers.0.pre_feedforward_layernorm.weight"
_ONLY_GEMMA3 = "layers.0.self_attn.q_norm.weight"
_UNUSED = r"(lm_head|vision_tower|vision_model|multi_modal_projector)\.|spiece_model$"

# No shape gives these. They are those of Gemma-2 2B and Gemma-3 12B.
_GEMMA2_HEAD = 256
_GEMMA3_CONSTANTS = {
    "sliding_window": 1024,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}


def _build_gemma2(config: Mapping[str, Any]) -> nn.Module:
    from transformers import Gemma2Config, Gemma2Model

    return Gemma2Model(Gemma2Config(**deepcopy(dict(config))))


def _build_gemma3(config: Mapping[str, Any]) -> nn.Module:
    from transformers import Gemma3TextConfig, Gemma3TextModel

    return Gemma3TextModel(Gemma3TextConfig(**deepcopy(dict(config))))


def _language_model(file: Checkpoint, *, gemma3: bool) -> Checkpoint | None:
    weights = file.find(_ANY_GEMMA, _PREFIXES)
    return weights.without(_UNUSED) if weights and (_ONLY_GEMMA3 in weights) == gemma3 else None


def _sizes(weights: Checkpoint, head_size: int) -> dict[str, Any]:
    sizes = qwen_config(weights, head_size)  # Gemma names its layers as Qwen does, but rotates differently.
    del sizes["rope_parameters"]
    return sizes | {"head_dim": head_size, "query_pre_attn_scalar": head_size}


def _gemma2_from_file(file: Checkpoint) -> NetworkSpec | None:
    weights = _language_model(file, gemma3=False)
    return NetworkSpec(_GEMMA2, weights, _build_gemma2, _sizes(weights, _GEMMA2_HEAD)) if weights else None


def _gemma3_from_file(file: Checkpoint) -> NetworkSpec | None:
    if not (weights := _language_model(file, gemma3=True)):
        return None
    return NetworkSpec(
        _GEMMA3, weights, _build_gemma3, _sizes(weights, weights.shape(_ONLY_GEMMA3)[0]) | _GEMMA3_CONSTANTS
    )


def _from_folder(file: Checkpoint, config: dict[str, Any], *, gemma3: bool) -> NetworkSpec:
    title, build = (_GEMMA3, _build_gemma3) if gemma3 else (_GEMMA2, _build_gemma2)
    if not (weights := _language_model(file, gemma3=gemma3)):
        raise KilnError(f"{file.path} does not hold the {title}: put that model's files there.")
    return NetworkSpec(title, weights, build, config.get("text_config") or config)


TEXT_ENCODER = Part(
    _GEMMA2,
    "text encoder",
    "text_encoder",
    _gemma2_from_file,
    partial(_from_folder, gemma3=False),
    quantizable=QWEN_LAYERS,
    block_lists=("layers",),
)
REFINER_TEXT_ENCODER = Part(
    _GEMMA3,
    "text encoder",
    "refiner/text_encoder",
    _gemma3_from_file,
    partial(_from_folder, gemma3=True),
    quantizable=QWEN_LAYERS,
    block_lists=("layers",),
)
