"""The arithmetic of quantized layers in training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ...kernels.int8 import ops
from ..patching import patched
from ..report import Report
from ..settings.train import TrainSettings
from ..weights.quantized import MIN_ROWS, QuantizedLinear, fits_8_bits, weights_only
from .hardware import describe
from .products import reporting_fallbacks
from .quantize import Quantizable

FEATURE = "int8 products"
PLAIN = "plain PyTorch, which is slower than floats"


@contextmanager
def training_products(
    net: nn.Module, settings: TrainSettings, device: torch.device, report: Report, layers: Quantizable | None = None
) -> Iterator[None]:
    """Validation and previews have to see the network that is being trained. `layers` names the delicate ones."""
    with ExitStack() as stack:
        stack.enter_context(weights_only(net))
        if settings.int8_products != "off":
            chosen = _int8_layers(net, layers)
            if not chosen:
                report.not_engaged[FEATURE] = "the model has no int8 layers: set quantize to int8, or load an int8 file"
            elif kernels := fused_kernels(device, chosen[0].compute_dtype, report):
                announce(settings.int8_products, len(chosen), kernels, report)
                if how := report.engaged.get("dit quantization"):
                    report.engaged["dit quantization"] = how.replace("weights only", "with 8-bit products")
                stack.enter_context(reporting_fallbacks(report))
                for layer in chosen:
                    stack.enter_context(patched(layer, int8_products=settings.int8_products))
        yield


def _int8_layers(net: nn.Module, layers: Quantizable | None) -> list[QuantizedLinear]:
    return [
        layer
        for path, layer in net.named_modules()
        if isinstance(layer, QuantizedLinear) and layer.weight.dtype == torch.int8 and fits_8_bits(layer.weight)
        if layers is None or layers.is_main(path)
    ]


@torch.no_grad()
def fused_kernels(device: torch.device, dtype: torch.dtype, report: Report) -> tuple[str, str] | None:
    """What will run forward and backward, by name. A CPU has the same arithmetic, so that a run can be tried there."""
    if device.type == "cpu":
        return PLAIN, PLAIN
    capability = describe(device).capability
    weight = torch.ones(64, 64, dtype=torch.int8, device=device).tril()
    x, scale = weight[:MIN_ROWS].to(dtype), torch.ones((), device=device)
    with reporting_fallbacks(report):  # An installed Triton may lack its compiler.
        for _ in ops.routes(capability):
            ops.int8_input_gradient(ops.int8_linear(x, weight, scale), weight, scale)
    if routes := ops.routes(capability):
        return routes[0].products.name, routes[-1].products.name
    report.not_engaged[FEATURE] = f"as no fused kernel runs ({ops.obstacle(capability)})"
    return None


def announce(setting: str, layers: int, kernels: tuple[str, str], report: Report) -> None:
    forward, backward = kernels
    ways = f"forward by {forward}"
    if setting == "both":
        ways = f"forward and backward by {forward}" if forward == backward else f"{ways}, backward by {backward}"
    report.engaged[FEATURE] = f"in {layers} layers, {ways} (approximate)"
