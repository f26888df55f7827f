"""The bytes that a network's weights take once they are loaded, from shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..accel.quantize import BYTES_PER_VALUE, Converter, Quantizable
from ..weights.quantized import QuantizedWeight, set_quantized_weight
from ..weights.spec import NetworkSpec


@dataclass(frozen=True)
class AsStored:
    """A `Convert` that leaves large 16-bit weights as they are, although the arithmetic has 32 bits. It is exact."""

    layers: Quantizable

    def covers(self, path: str, layer: nn.Module) -> bool:
        return type(layer) is nn.Linear and self.layers.scheme_of(path, layer, "int8") is not None

    def __call__(self, path: str, layer: nn.Module, stored: QuantizedWeight) -> bool:
        if taken := stored.values.itemsize == 2 and self.covers(path, layer):
            set_quantized_weight(layer, stored, torch.float32)
        return taken


@dataclass(frozen=True)
class Sizes:
    parameters: dict[nn.Parameter, float]
    """Of the skeleton."""
    dequantized: int
    """One layer at a time has a dense copy."""

    @property
    def total(self) -> int:
        return round(sum(self.parameters.values()))

    def of(self, blocks: Sequence[nn.Module]) -> list[int]:
        return [round(sum(self.parameters[parameter] for parameter in block.parameters())) for block in blocks]


def loaded_sizes(spec: NetworkSpec, convert: Converter | AsStored | None, dtype: torch.dtype) -> Sizes:
    converter = convert if isinstance(convert, Converter) else None
    size = dtype.itemsize
    sizes: dict[nn.Parameter, float] = {}
    dequantized = 0
    for path, layer in spec.skeleton.named_modules():
        scheme = converter and converter.layers.scheme_of(path, layer, converter.scheme)
        as_stored = converter or (isinstance(convert, AsStored) and convert.covers(path, layer))
        for name, parameter in layer.named_parameters(path, recurse=False):
            stored = spec.stored_dtypes[name].itemsize
            each: float = size
            if parameter.ndim > 1 and scheme:
                each = BYTES_PER_VALUE[scheme]
            elif parameter.ndim > 1 and type(layer) is nn.Linear and (as_stored or stored == 1):
                each = min(stored, size)
            sizes[parameter] = each * parameter.numel()
            if each < size:
                dequantized = max(dequantized, size * parameter.numel())
    return Sizes(sizes, dequantized)
