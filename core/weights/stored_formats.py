"""Files whose weights are already quantized: plain fp8, the three forms of scaled fp8, and the host's int8."""

import json

import torch
from torch import Tensor

from ..errors import KilnError
from .checkpoint import Checkpoint

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BOOKKEEPING = r"(.*\.)?(scaled_fp8|scale_weight|scale_input|weight_scale|input_scale|comfy_quant)$"
"""Keys that describe a quantization and are no weights themselves."""

_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_REMEDY = "use a bf16, fp16, fp8 or plain int8 file"


def check_formats(checkpoint: Checkpoint) -> None:
    """Refuse every other quantization by name, and a scaled file that has lost a scale."""
    try:
        layers = json.loads(checkpoint.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        notes = (checkpoint.read(key) for key in checkpoint.tensors if key.endswith(".comfy_quant"))
        described = [*layers.values(), *(json.loads(note.numpy().tobytes()) for note in notes)]
        formats = {_format_name(layer) for layer in described}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise KilnError(f"{checkpoint.path} has a damaged note of its quantization: download it again.") from error
    if unknown := sorted(formats.difference(_FORMATS)):
        raise KilnError(f"{checkpoint.path} is quantized as {', '.join(unknown)}: {_REMEDY}.")
    in_fp8 = [key for key in checkpoint.tensors if key.endswith(".weight") and checkpoint.dtype(key) in FP8]
    unscaled = [key for key in in_fp8 if _scale_key(checkpoint, key) is None]
    if unscaled and (described or len(unscaled) < len(in_fp8)):
        raise KilnError(f"{checkpoint.path} is incomplete, as {unscaled[0]} lacks its scale: download it again.")


def _format_name(layer: dict | str) -> str:
    if isinstance(layer, str):
        return layer
    rotated = layer.get("convrot") or (layer.get("params") or {}).get("convrot")
    return f"{layer['format']} with convrot" if rotated else layer["format"]


def is_usable(checkpoint: Checkpoint, key: str) -> bool:
    dtype = checkpoint.dtype(key)
    return dtype.is_floating_point or (dtype == torch.int8 and _scale_key(checkpoint, key) is not None)


def read_scale(checkpoint: Checkpoint, key: str) -> Tensor | None:
    """What the weight `key` is multiplied by: a scalar, or a column with a value per row."""
    name = _scale_key(checkpoint, key)
    if name is None:
        return None
    scale = checkpoint.read(name).float()
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.numel() != checkpoint.shape(key)[0]:
        raise KilnError(f"{checkpoint.path} scales {key} block by block: {_REMEDY}.")
    return scale.reshape(-1, 1)


def _scale_key(checkpoint: Checkpoint, key: str) -> str | None:
    names = (key.removesuffix("weight") + suffix for suffix in ("weight_scale", "scale_weight"))
    return next((name for name in names if name in checkpoint), None) if key.endswith(".weight") else None
