"""Choosing a quantization for a device, proving it there, and converting layers as they load."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from ...kernels.int8 import ops
from ..errors import KilnError, brief
from ..report import Report
from ..weights import quantized
from ..weights.quantized import QuantizedMatmul, QuantizedWeight
from ..weights.spec import NetworkSpec
from ..weights.stored_formats import FP8
from . import products
from .hardware import Hardware

BYTES_PER_VALUE = {"int8": 1.0, "fp8_storage": 1.0, "fp8_compute": 1.0, "int4": 0.5 + 4 / quantized.INT4_GROUP}
_LARGE_VAE_VALUES = 500_000_000
_PROBE_ERROR = 0.08
"""fp8 activations alone are off by about 3%. A broken kernel is off by about 100%."""
_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Quantizable:
    """Regular expressions for a network's layers. All others keep the file's precision."""

    main: str
    sensitive: str = "(?!)"
    """Large but delicate, such as modulation: never below 8 bits, and their inputs are never rounded."""

    def is_sensitive(self, path: str) -> bool:
        return re.fullmatch(self.sensitive, path) is not None

    def is_main(self, path: str) -> bool:
        return re.fullmatch(self.main, path) is not None and not self.is_sensitive(path)

    def scheme_of(self, path: str, layer: nn.Module, scheme: str) -> str | None:
        if not isinstance(layer, _LAYERS):
            return None
        if self.is_sensitive(path):
            return "int8" if scheme == "int4" else scheme
        return scheme if self.is_main(path) else None


def candidates(kind: str, hardware: Hardware, values: int) -> list[str]:
    """What `auto` tries, in order, for a part of this kind with so many values."""
    storage = "int8" if hardware.device.type == "mps" else "fp8_storage"  # Apple's GPUs have no fp8 type.
    if kind == "text encoder":
        return []  # It runs once per prompt, and its error shows in every step.
    if kind == "VAE":
        return [storage] if values > _LARGE_VAE_VALUES else []
    if hardware.capability >= (8, 9):
        # GeForce cards run fp8 at half rate when it accumulates in fp32.
        return ["int8", "fp8_compute"] if hardware.consumer else ["fp8_compute", "int8"]
    return ["int8"] if hardware.capability >= (8, 0) or hardware.device.type == "cpu" else [storage]


def choose(
    asked: str,
    kind: str,
    spec: NetworkSpec,
    hardware: Hardware,
    dtype: torch.dtype,
    *,
    compiled: bool = False,
    training: bool = True,
) -> tuple[str | None, str]:
    """The scheme, or None and why. Nothing is loaded yet, so `auto` may still settle for dense weights."""
    if asked == "off":
        return None, ""
    values = sum(parameter.numel() for parameter in spec.skeleton.parameters())
    reasons = []
    schemes = candidates(kind, hardware, values) if asked == "auto" else [asked]
    if asked == "auto" and kind not in ("text encoder", "VAE") and not (compiled and kind == "denoiser"):
        schemes = _uncompiled(schemes, spec, training)
    for scheme in schemes:
        if (reason := _trial(scheme, hardware, dtype)) is None:
            return scheme, ""
        if asked != "auto":
            raise KilnError(f"The {spec.title} cannot be {asked} on {hardware}, as {reason}: choose auto or another.")
        reasons.append(f"{scheme} failed, as {reason}")
    return None, "; ".join(reasons) or f"auto keeps this {kind} as it is"


def _uncompiled(schemes: list[str], spec: NetworkSpec, training: bool) -> list[str]:
    """Eagerly fp8 products cost more memory traffic than they gain, and fp8 takes two passes to dequantize.

    int8 takes one, so it goes first. But an fp8 file is not rounded again, and a run resumes only in its own format.
    """
    stays = training or any(spec.checkpoint.dtype(key) in FP8 for key in spec.checkpoint.tensors)
    stored = ["fp8_storage" if scheme == "fp8_compute" else scheme for scheme in schemes]
    return stored if stays else list(dict.fromkeys(["int8", *stored]))


def _trial(scheme: str, hardware: Hardware, dtype: torch.dtype) -> str | None:
    if scheme == "fp8_compute" and hardware.device.type != "cpu" and hardware.capability < (8, 9):
        return "fp8 arithmetic needs an NVIDIA card from the RTX 40 series on"
    try:
        layer = nn.Linear(64, 64, bias=False, device="meta")
        weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(hardware.device)
        Converter(scheme, Quantizable(""), hardware, dtype)("", layer, QuantizedWeight(weight, None))
        _probe(layer)
    except Exception as error:
        return f"a trial layer failed ({brief(error)})"
    return None


@dataclass(frozen=True)
class Converter:
    scheme: str
    layers: Quantizable
    hardware: Hardware
    dtype: torch.dtype

    def __call__(self, path: str, layer: nn.Module, stored: QuantizedWeight) -> bool:
        scheme = self.layers.scheme_of(path, layer, self.scheme)
        if scheme is None:
            # A 16-bit weight needn't take 32 bits just because the arithmetic does.
            keep = type(layer) is nn.Linear and stored.values.itemsize == 2 < self.dtype.itemsize
            if keep:
                quantized.set_quantized_weight(layer, stored, self.dtype)
            return keep
        product = None if self.layers.is_sensitive(path) else self.product()
        quantized.set_quantized_weight(layer, encoded(stored, scheme), self.dtype, product)
        return True

    def product(self) -> QuantizedMatmul | None:
        if self.scheme == "fp8_compute":
            return products.fp8_product
        return products.int8_route(self.hardware) if self.scheme == "int8" else None

    @contextmanager
    def running(self, net: nn.Module, report: Report) -> Iterator[None]:
        """Around sampling. A kernel may have been offered or turned off since the network was loaded."""
        if self.scheme != "int8" or self.hardware.device.type != "cuda":
            yield
            return
        product = self.product()
        if product is None:
            report.not_engaged["int8 products"] = f"as no fused kernel runs ({ops.obstacle(self.hardware.capability)})"
        for path, layer in net.named_modules():
            if isinstance(layer, quantized.QuantizedLinear) and self.layers.is_main(path):
                layer.product = product
        with products.reporting_fallbacks(report):
            yield

    def verify(self, net: nn.Module) -> None:
        """Every chosen layer is converted, none has a hook, and one of each shape gives the right product."""
        probed = set()
        for path, layer in net.named_modules():
            if self.layers.scheme_of(path, layer, self.scheme) and not quantized.is_quantized(layer):
                raise ValueError(f"{path} was left dense")
            if layer._forward_pre_hooks or layer._forward_hooks or hasattr(layer, "_diffusers_hook"):
                raise ValueError(f"a hook was left on {path}")
            if isinstance(layer, quantized.QuantizedLinear) and layer.product and layer.dense_shape not in probed:
                probed.add(layer.dense_shape)
                _probe(layer, self.hardware.device)


def encoded(stored: QuantizedWeight, scheme: str) -> QuantizedWeight:
    """A weight that the file already holds in this format is not rounded a second time."""
    have = stored.values.dtype
    if have in {"int8": [torch.int8], "fp8_storage": FP8, "fp8_compute": FP8[:1]}.get(scheme, ()):
        return stored
    weight = stored.dequantize(stored.values.shape, torch.float32) if have.itemsize == 1 else stored.values
    if scheme == "int4":
        return quantized.to_4_bits(weight)
    return quantized.to_8_bits(weight, torch.int8 if scheme == "int8" else torch.float8_e4m3fn)


@torch.no_grad()
def _probe(layer: nn.Module, device: torch.device | None = None) -> None:
    """A real forward, long and short, with a row of zeros as padding has."""
    assert isinstance(layer, quantized.QuantizedLinear)
    home = layer.weight.device
    layer.to(device or home)
    for rows in (2 * quantized.MIN_ROWS, 3):
        x = torch.randn(rows, layer.in_features, generator=torch.Generator().manual_seed(0))
        x = x.to(layer.weight.device, layer.compute_dtype).index_fill_(
            0, torch.tensor(1, device=layer.weight.device), 0
        )
        expected = functional.linear(x, quantized.dense_weight(layer), layer.bias).float()
        if not (layer(x).float() - expected).norm() <= _PROBE_ERROR * expected.norm():
            raise ArithmeticError("its product was wrong or not finite")
    layer.to(home)
