"""The tiny models with residual streams far beyond fp16's range, as Anima's is. Each layer's output is within it."""

import re
import shutil

import torch
from safetensors.torch import save_file

from framekiln.core.families.opening import ASSETS, open_model

_GAIN = 128
_INPUTS = r"(patch_embed|x_embedder)\.proj\..*"
_UPDATES = r"transformer_blocks\.\d+\.(attn\d?\.(to_out\.0|to_add_out)|ff(_context)?\.net\.2)\..*"
_MODULATIONS = (
    r"time_embed\.t_embedder\.linear_2\..*|transformer_blocks\.\d+\.(norm\d\.linear_2|norm1(_context)?\.linear)\..*"
)
"""Their rows come in threes: shift, scale and gate."""


def loud_copy(name, folder):
    """A model folder. The streams are only read through norms, so it still computes much the same."""
    spec = open_model(name).spec("dit")
    tensors = spec.load(torch.float32, torch.device("cpu")).state_dict()
    width = spec.settings.num_attention_heads * spec.settings.attention_head_dim
    for key, tensor in tensors.items():
        if re.fullmatch(_INPUTS, key):
            tensor *= _GAIN**2 / 4
        elif re.fullmatch(_UPDATES, key):
            tensor *= _GAIN
        elif re.fullmatch(_MODULATIONS, key):
            tensor.unflatten(0, (-1, 3, width))[:, 2] *= _GAIN
    shutil.copytree(
        ASSETS / name, folder, ignore=lambda at, names: _weights(names) if "transformer" in at[-11:] else []
    )
    save_file(tensors, folder / "transformer" / "diffusion_pytorch_model.safetensors")
    return folder


def _weights(names):
    return [name for name in names if name != "config.json"]
