"""A frozen layer's forward and backward at real sizes: fused int8 beside bf16, other routes and comfy-kitchen."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import harness
import torch
from torch import Tensor
from torch.nn import functional

from framekiln.core.accel.hardware import describe
from framekiln.core.weights.quantized import to_8_bits
from framekiln.kernels.int8 import ops, reference

DEVICE = harness.DEVICE
LAYERS = {
    "anima_attention": (4096, 2048, 2048),
    "anima_up": (4096, 2048, 8192),
    "anima_down": (4096, 8192, 2048),
    "hunyuan_attention": (14310, 2048, 2048),
    "hunyuan_up": (14310, 2048, 8192),
    "hunyuan_down": (14310, 8192, 2048),
    "flux_qkv": (4096, 3072, 9216),
    "flux_single_in": (4608, 3072, 21504),
    "flux_single_out": (4608, 15360, 3072),
}
"""Tokens, inputs and outputs: 1024 px pictures, and 33 frames at 480p."""
LIMIT = 0.03
"""Of the result's norm, against bf16's with the same weights."""


def routes(tokens: int, inputs: int, outputs: int, dtype: torch.dtype) -> dict[str, dict[str, Callable[[], Tensor]]]:
    """By pass. On a CPU `fused` is the reference too."""
    x, gradient = (torch.randn(tokens, width, device=DEVICE, dtype=dtype) for width in (inputs, outputs))
    stored = to_8_bits(torch.randn(outputs, inputs, device=DEVICE) / inputs**0.5, torch.int8)
    dequantized, bias = partial(stored.dequantize, (outputs, inputs), dtype), torch.randn_like(gradient[0]) / 10
    (weight, scale), dense = stored, dequantized()
    assert scale is not None
    forward: dict[str, Callable[[], Tensor]] = {
        "dense": lambda: functional.linear(x, dense, bias),
        "weights_only": lambda: functional.linear(x, dequantized(), bias),
        "unfused": lambda: reference.linear(x, weight, scale, bias),
        "fused": lambda: ops.int8_linear(x, weight, scale, bias),
    }
    if find_spec("comfy_kitchen"):  # It has no backward pass.
        forward["kitchen"] = partial(import_module("comfy_kitchen").int8_linear, x, weight, scale, bias, dtype)
    backward: dict[str, Callable[[], Tensor]] = {
        "dense": lambda: gradient @ dense,
        "weights_only": lambda: gradient @ dequantized(),
        "unfused": lambda: reference.input_gradient(gradient, weight, scale),
        "fused": lambda: ops.int8_input_gradient(gradient, weight, scale),
    }
    return {"forward": forward, "backward": backward}


def milliseconds(cases: dict[str, Callable[[], Tensor]], rounds: int, calls: int) -> dict[str, float]:
    """The check of agreement is also the warm-up. Calls are queued in a row, as a model's are."""
    expected = cases["dense"]()
    for name, case in cases.items():
        if not (error := harness.relative_error(case(), expected)) <= LIMIT:
            raise SystemExit(f"{name} differs from the dense product by {error:.2g}, more than {LIMIT:g}.")

    def queued(case: Callable[[], Tensor]) -> None:
        for _ in range(calls):
            case()

    seconds = harness.interleaved({name: partial(queued, case) for name, case in cases.items()}, rounds, warmup=0)
    return {name: 1000 * value / calls for name, value in seconds.items()}


@torch.no_grad()
def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5 if on_gpu else 1, help="timed runs of each case")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS)[: None if on_gpu else 1])
    args = parser.parse_args()
    torch.manual_seed(0)
    times: dict[str, Any] = {}
    for name in args.layers:
        passes = routes(*LAYERS[name], torch.bfloat16 if on_gpu else torch.float32)
        times[name] = {way: milliseconds(cases, args.rounds, 20 if on_gpu else 1) for way, cases in passes.items()}
    speedups = {
        f"{way}_speedup": {
            route: statistics.geometric_mean(each[way]["dense"] / each[way][route] for each in times.values())
            for route in cases
        }
        for way, cases in times[args.layers[0]].items()
    }
    harness.finish(**speedups, not_fused=ops.obstacle(describe(DEVICE).capability), milliseconds=times)


if __name__ == "__main__":
    main()
