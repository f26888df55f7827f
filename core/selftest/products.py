"""Checks on quantized layers and on the kernels of 8-bit arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.int8 import ops, reference
from ...kernels.int8.launch import TritonProducts
from ..accel.quantize import Converter, Quantizable
from ..accel.training_products import FEATURE
from ..report import Report
from ..weights.quantized import QuantizedWeight, to_8_bits
from . import models, networks
from .bench import Bench, CannotRunError, FaultError, Work, require_engaged

ROUNDING = {"int8": 0.03, "fp8_storage": 0.05, "fp8_compute": 0.07, "int4": 0.15}
"""About twice what each format's steps cost on normal values: 0.9% for int8 and 2.6% for fp8, each in the weight and
in the input, and 9% for int4."""
_TRAINING_ROUNDING = 0.1
"""int8's error adds up over the layers, forward and then backward."""
_PROMPT = 77
"""Tokens. So few run through another tiling."""


def quantized_layer(scheme: str, bench: Bench) -> None:
    """The plain path is the dense layer."""
    if scheme.startswith("fp8") and bench.device.type == "mps":
        raise CannotRunError("Apple's GPUs have no fp8 type")
    if scheme == "fp8_compute" and bench.device.type != "cpu" and bench.hardware.capability < (8, 9):
        raise CannotRunError("fp8 arithmetic needs an NVIDIA card from the RTX 40 series on")
    if scheme == "fp8_compute" and bench.device.type == "cpu" and not _has_fp8_on_a_cpu():
        raise CannotRunError("this PyTorch has no fp8 product for a CPU")
    converter, report = Converter(scheme, Quantizable(".*"), bench.hardware, bench.dtype), Report()
    fast = bench.measure(_quantized(bench, converter, report))
    if converter.product():
        bench.figures["outcome"] = "with 8-bit products"
        for name, why in report.not_engaged.items():
            raise FaultError(f"The run fell back from {name}: {why}.")
    else:
        bench.figures["outcome"] = "weights only"
    plain = bench.once("dense layer", lambda: bench.measure(_dense(bench, bench.dtype)))
    exact = bench.once("fp32 layer", lambda: bench.result(_dense(bench, torch.float32)))
    bench.compare(fast, plain, exact, ROUNDING[scheme])


def _has_fp8_on_a_cpu() -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "CPU")


@contextmanager
def _quantized(bench: Bench, converter: Converter, report: Report) -> Iterator[Work]:
    x, weight, bias = _layer(bench, bench.dtype)
    layer: Any = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.bias = nn.Parameter(bias, requires_grad=False)
    converter("0", layer, QuantizedWeight(weight, None))
    with torch.no_grad(), converter.running(nn.Sequential(layer), report):
        if (product := converter.product()) and product(x[:_PROMPT], layer.weight, layer.weight_scale) is None:
            raise FaultError("The 8-bit product declined a layer that suits it.")
        yield lambda: [layer(x)]


@contextmanager
def _dense(bench: Bench, dtype: torch.dtype) -> Iterator[Work]:
    x, weight, bias = _layer(bench, dtype)
    yield lambda: [functional.linear(x, weight, bias)]


def _layer(bench: Bench, dtype: torch.dtype) -> list[Tensor]:
    """The input, weight and bias of a feed-forward's first layer. Rows differ in size, so that each scale matters."""
    tokens, inputs, outputs = bench.size((4096, 2048, 8192), (128, 128, 256))
    bench.figures["size"] = f"{tokens} tokens, {inputs} inputs, {outputs} outputs"

    def rows(count: int, seed: int) -> Tensor:
        return bench.normal(count, inputs, seed=seed) * 2.0 ** -(torch.arange(count)[:, None] % 3)

    drawn = bench.once("layer", lambda: (rows(tokens, 0), rows(outputs, 1) / 32, bench.normal(outputs, seed=2) / 8))
    return [tensor.to(bench.device, dtype) for tensor in drawn]


def triton_kernels(bench: Bench) -> None:
    route = next(route for route in ops.ROUTES if isinstance(route.products, TritonProducts))
    _kernels(bench, route.products, ops.TOLERANCE)


def host_kernels(bench: Bench) -> None:
    route = next((route for route in ops.ROUTES if not isinstance(route.products, TritonProducts)), None)
    if route is None:
        raise CannotRunError("they come with ComfyUI, so only the node checks them")
    _kernels(bench, route.products, ops.HOST_TOLERANCE)


def _kernels(bench: Bench, products: ops.Products, tolerance: float) -> None:
    """Forward and backward, past the gates that would turn a wrong kernel off. The plain path is the dense layer."""
    if why := products.obstacle(bench.hardware.capability):
        raise CannotRunError(why)
    x, weight, bias = _layer(bench, bench.dtype)
    bench.figures["size"] += ", forward and backward"
    values, scale = to_8_bits(weight, torch.int8)
    assert scale is not None
    gradient = functional.linear(x, weight)

    def both_ways(kernels: ops.Products, tokens: int) -> list[Tensor]:
        forward = kernels.linear(x[:tokens], values, scale, bias)
        return [forward, kernels.input_gradient(gradient[:tokens], values, scale)]

    with torch.cuda.device(bench.device) if x.is_cuda else nullcontext():
        short = both_ways(products, _PROMPT)
        fast = bench.measure(nullcontext(lambda: both_ways(products, len(x)) + short))
    plain = bench.measure(nullcontext(lambda: [functional.linear(x, weight, bias), gradient @ weight]))
    exact = partial(both_ways, reference)  # type: ignore[arg-type]
    bench.compare(fast, plain, bench.result(nullcontext(lambda: exact(len(x)) + exact(_PROMPT))), tolerance)


def int8_training(bench: Bench) -> None:
    """The plain path has the same int8 weights, and multiplies in floats."""
    capability = bench.hardware.capability
    if bench.device.type != "cpu" and all(route.products.obstacle(capability) for route in ops.ROUTES):
        raise CannotRunError(f"no fused kernel runs here ({ops.obstacle(capability)})")
    model, report = models.anima(bench, quantize="int8"), Report()
    fast = bench.measure(networks.training(bench, model, report, int8_products="both"))
    require_engaged(report, FEATURE)
    for status in ops.statuses():
        if status.why_not:
            raise FaultError(f"The run fell back from {status.name}: {status.why_not}.")
    bench.figures["outcome"] = report.engaged[FEATURE]
    plain = bench.measure(networks.training(bench, model, Report()))
    bench.compare(fast, plain, plain.later, _TRAINING_ROUNDING)
