"""The LTX-2 video VAE, causal or not, under diffusers' names or Lightricks'."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ....errors import KilnError
from ....model.base import Part
from ....settings.sana_wm import CELL
from ....weights.checkpoint import Checkpoint
from ....weights.naming import Naming, WeightSlice
from ....weights.spec import NetworkSpec
from ...shared import VAE_LAYERS, VAE_PREFIXES

_VAE = "LTX-2 video VAE"
_STATISTICS = {
    "latents_mean": "per_channel_statistics.mean-of-means",
    "latents_std": "per_channel_statistics.std-of-means",
}
"""diffusers' name, and Lightricks'."""
_ENCODER_STAGES = 4
_DECODER_STAGES = 3


def _build_vae(config: Mapping[str, Any]) -> nn.Module:
    from diffusers import AutoencoderKLLTX2Video

    vae = AutoencoderKLLTX2Video.from_config({key: config[key] for key in config if key not in _STATISTICS})
    if vae.config.timestep_conditioning or vae.config.patch_size * 2 ** len(vae.decoder.up_blocks) != CELL:
        raise ValueError(f"SANA-WM's VAE takes no timestep and has cells of {CELL} pixels")
    for name in _STATISTICS:
        vae.register_buffer(name, torch.tensor(config[name]), persistent=False)
    return vae


def _lightricks(key: str) -> WeightSlice:
    """Lightricks numbers each half's stages, resamplers and middle block in one sequence."""
    match = re.fullmatch(r"(encoder|decoder)\.(?:mid_block|\w+_blocks\.(\d))\.(resnets|\w+samplers\.0)\.(.+)", key)
    if not match:
        return WeightSlice(key)
    half, stage, kind, rest = match.groups()
    resampler = kind != "resnets"
    if half == "encoder":
        block = f"down_blocks.{2 * int(stage or _ENCODER_STAGES) + resampler}"
    else:
        block = f"up_blocks.{2 * int(stage) + 2 - resampler if stage else 0}"
    return WeightSlice(f"{half}.{block}.{rest}" if resampler else f"{half}.{block}.res_blocks.{rest}")


def _vae_from_file(file: Checkpoint) -> NetworkSpec | None:
    namings: list[Naming] = [WeightSlice, _lightricks]
    for naming in namings:
        weights = file.find(naming("encoder.down_blocks.3.downsamplers.0.conv.conv.weight").key, VAE_PREFIXES)
        if weights and any(name in weights for name in ("latents_mean", _STATISTICS["latents_mean"])):
            return _vae_spec(weights, _vae_config(weights, naming), naming)
    return None


def _vae_config(weights: Checkpoint, naming: Naming) -> dict[str, Any]:
    def depth(block: str) -> int:
        return weights.count(naming(f"{block}.resnets.0").key.removesuffix(".0"))

    def width(block: str) -> int:
        return weights.shape(naming(f"{block}.resnets.0.conv1.conv.weight").key)[0]

    down = [*(f"encoder.down_blocks.{i}" for i in range(_ENCODER_STAGES)), "encoder.mid_block"]
    up = [*(f"decoder.up_blocks.{i}" for i in reversed(range(_DECODER_STAGES))), "decoder.mid_block"]
    return {
        "latent_channels": weights.shape("decoder.conv_in.conv.weight")[1],
        "block_out_channels": [width(block) for block in down[1:]],
        "layers_per_block": [depth(block) for block in down],
        "decoder_block_out_channels": [width(block) for block in up[1:]],
        "decoder_layers_per_block": [depth(block) for block in up],
        # Both decoders have the same shapes, so a name has to tell them apart.
        "decoder_causal": bool(re.search(r"(?<!non)(?<!non[-_])causal", "/".join(weights.path.parts[-2:]).lower())),
    }


def _vae_spec(weights: Checkpoint, config: dict[str, Any], naming: Naming = WeightSlice) -> NetworkSpec:
    """The latent statistics travel in the config: they are needed before any weights load."""
    statistics = {}
    for name, other in _STATISTICS.items():
        key = other if other in weights else name
        if weights.shape(key) != (weights.shape("decoder.conv_in.conv.weight")[1],):
            raise KilnError(f"{weights.path} does not have one {name} for each latent channel: download it again.")
        statistics[name] = weights.read(key).float().tolist()
    return NetworkSpec(
        _VAE, weights.without(r"latents_(mean|std)$|per_channel_statistics\."), _build_vae, config | statistics, naming
    )


VAE = Part(_VAE, "VAE", "vae", _vae_from_file, _vae_spec, quantizable=VAE_LAYERS)
