"""The refiner and its text connectors: LTX-2's, without the audio half that SANA-WM never runs."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ....accel.quantize import Quantizable
from ....model.base import Part
from ....weights.checkpoint import Checkpoint
from ....weights.spec import NetworkSpec

_REFINER = "SANA-WM refiner"
_CONNECTORS = "SANA-WM refiner's text connector"
_AUDIO = r".*(audio|av_cross_attn|a2v)"
_HEAD_SIZE = 128
"""No shape gives the refiner's, or its connectors'."""
_REFINER_LAYERS = Quantizable(r"transformer_blocks\..*")
_CONNECTOR_LAYERS = Quantizable(r"video_connector\.transformer_blocks\..*", sensitive="text_proj_in")


def _build_refiner(config: Mapping[str, Any]) -> nn.Module:
    from diffusers import SanaWMLTX2RefinerTransformer3DModel

    refiner = SanaWMLTX2RefinerTransformer3DModel.from_config(dict(config))
    if (refiner.config.patch_size, refiner.config.patch_size_t) != (1, 1) or refiner.prompt_modulation:
        raise ValueError("SANA-WM's refiner has patches of one cell and no prompt modulation")
    for module in (refiner, *refiner.transformer_blocks):
        names = [name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))]
        for name in names:
            if re.match(_AUDIO, name):
                delattr(module, name)
    return refiner


def _refiner_from_file(file: Checkpoint) -> NetworkSpec | None:
    if "transformer_blocks.0.audio_to_video_attn.to_q.weight" not in file or "proj_in.weight" not in file:
        return None
    width, channels = file.shape("proj_in.weight")
    config = {
        "in_channels": channels,
        "out_channels": channels,
        "num_attention_heads": width // _HEAD_SIZE,
        "attention_head_dim": _HEAD_SIZE,
        "cross_attention_dim": width,
        "num_layers": file.count("transformer_blocks"),
        "caption_channels": file.shape("caption_projection.linear_1.weight")[1],
        "rope_type": "split",
    }
    return _refiner_spec(file, config)


def _refiner_spec(weights: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    return NetworkSpec(_REFINER, weights.without(_AUDIO), _build_refiner, config)


class _NoAudio(nn.Module):
    def forward(self, states: Tensor, mask: Tensor) -> tuple[None, None]:
        return None, None


def _build_connectors(config: Mapping[str, Any]) -> nn.Module:
    from diffusers import LTX2TextConnectors

    connectors = LTX2TextConnectors.from_config(dict(config))
    if connectors.video_connector.learnable_registers is None:
        raise ValueError("SANA-WM's connectors replace padding with registers")
    connectors.audio_connector = _NoAudio()
    return connectors


def _connectors_from_file(file: Checkpoint) -> NetworkSpec | None:
    if "video_connector.learnable_registers" not in file:
        return None
    registers, width = file.shape("video_connector.learnable_registers")
    config = {
        "caption_channels": width,
        "text_proj_in_factor": file.shape("text_proj_in.weight")[1] // width,
        "video_connector_num_attention_heads": width // _HEAD_SIZE,
        "video_connector_attention_head_dim": _HEAD_SIZE,
        "video_connector_num_layers": file.count("video_connector.transformer_blocks"),
        "video_connector_num_learnable_registers": registers,
        "rope_type": "split",
    }
    return _connectors_spec(file, config)


def _connectors_spec(weights: Checkpoint, config: dict[str, Any]) -> NetworkSpec:
    return NetworkSpec(_CONNECTORS, weights.without(_AUDIO), _build_connectors, config)


REFINER = Part(
    _REFINER,
    "refiner",
    "refiner/transformer",
    _refiner_from_file,
    _refiner_spec,
    quantizable=_REFINER_LAYERS,
    block_lists=("transformer_blocks",),
)
CONNECTORS = Part(
    _CONNECTORS,
    "text encoder",
    "refiner/connectors",
    _connectors_from_file,
    _connectors_spec,
    quantizable=_CONNECTOR_LAYERS,
    block_lists=("video_connector.transformer_blocks",),
)
