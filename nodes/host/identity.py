"""Telling native models apart by their weights, whatever LoRAs are patched in."""

import hashlib
from typing import Any

import torch

_TENSORS = 64
_VALUES = 256


def weights_identity(patcher: Any) -> str:
    """Covers every shape, and the first values of tensors spread over the model. Quantized ones give only a shape."""
    net = patcher.model.diffusion_model
    parameters = sorted(getattr(net, "_orig_mod", net).named_parameters(), key=lambda pair: pair[0])
    digest = hashlib.sha256(repr([(name, tuple(parameter.shape)) for name, parameter in parameters]).encode())
    for name, parameter in parameters[:: max(1, len(parameters) // _TENSORS) | 1]:
        original = patcher.backup.get(f"diffusion_model.{name}")
        values = parameter if original is None else original.weight
        if type(values) in (torch.Tensor, torch.nn.Parameter) and not values.is_meta:
            digest.update(values.detach().flatten()[:_VALUES].float().cpu().numpy().tobytes())
    return digest.hexdigest()
