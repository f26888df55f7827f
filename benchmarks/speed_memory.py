"""Time, peak memory and error of each accelerator, for one step of Anima at 512 px, at full width."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import DEVICE, finish, interleaved, peak_bytes, relative_error
from models import DTYPE, anima_prompt, as_ours, stock_anima
from native import host
from peers import TOLERANCE
from torch import nn
from torch.nn import functional

from framekiln.core.model.component import Component
from framekiln.core.report import Report
from framekiln.core.settings.accel import AccelSettings

BLOCKS = 3
"""Of 28. The fewer, the more the time embedding, which is never quantized, weighs in `int8_weight_ratio`."""
CASES: dict[str, dict[str, Any]] = {
    "off": {"tier": "off"},
    "eager": {},
    "offload": {"offload_blocks": BLOCKS},
    "compile": {"tier": "compile"},
    "int8": {"quantize": "int8"},
    "fp8_storage": {"quantize": "fp8_storage"},
    "int4": {"quantize": "int4"},
    "stack": {"tier": "compile", "quantize": "int8"},
}
if DEVICE.type == "cuda":
    CASES |= {name: {"attention": name} for name in ("sdpa", "flash", "sage")} | {"max": {"tier": "max"}}
    CASES |= {"fp8_compute": {"quantize": "fp8_compute"}} if torch.cuda.get_device_capability() >= (8, 9) else {}


def weight_bytes(net: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*net.parameters(), *net.buffers()))


@torch.no_grad()
def main(folder: Path, stack: ExitStack) -> None:
    stock = stock_anima(BLOCKS)
    model, prompt = as_ours("tiny-anima", stock, folder), anima_prompt()
    latent, sigma = torch.randn(1, 16, 1, 64, 64, device=DEVICE), torch.tensor([0.6], device=DEVICE)
    states, ids = prompt["states"][None], prompt["t5_ids"][None].long()
    context, padded = (
        stock["adapter"](states.to(DEVICE, DTYPE), ids.to(DEVICE)),
        functional.pad(latent, (0, 0, 0, 0, 0, 0, 0, 1)),
    )
    steps: dict[str, Callable[[], Any]] = {"diffusers": lambda: stock["dit"](padded.to(DTYPE), sigma, context).sample}
    weights = {"diffusers": weight_bytes(stock["dit"])}
    for name, settings in CASES.items():
        own = {**model.components, "dit": Component(model.spec("dit"))}
        variant, report = replace(model, components=own, accel=AccelSettings(**settings)), Report()
        loaded = stack.enter_context(variant.use(["dit", "adapter"], DEVICE, report=report))
        denoiser = model.family.denoiser(loaded, report)
        steps[name], weights[name] = (
            partial(denoiser, latent, sigma, denoiser.prepare([prompt])),
            weight_bytes(loaded.nets["dit"]),
        )
        steps[name]()  # The first step, which fills in what later ones reuse.
        for feature, why in report.not_engaged.items():
            print(f"{name}: {feature} was not used, {why}", file=sys.stderr)
        assert "compile" not in report.not_engaged, f"{name} would be timed without its compiler"
    if native := stack.enter_context(host(folder)):
        native.call("load", file=str(model.spec("dit").checkpoint.path), blocks=BLOCKS)
        native.call("prepare", latent=latent.cpu(), time=sigma.cpu(), text=states, t5_ids=ids)
        steps["native"] = partial(native.call, "forward")

    expected = steps["diffusers"]().cpu()
    errors = {name: relative_error(step().cpu(), expected) for name, step in steps.items()}
    assert all(
        error < (0.2 if "quantize" in CASES.get(name, {}) or name == "sage" else TOLERANCE)
        for name, error in errors.items()
    ), errors
    seconds, results = interleaved(steps, rounds=9, warmup=0), {}
    for name, step in steps.items():
        peak = native.call("peak_bytes") if native and name == "native" else peak_bytes(step)
        held = weights[name] / 2**20 if name in weights else None
        results[name] = {
            "seconds": seconds[name],
            "step_peak_mib": peak / 2**20,
            "weights_mib": held,
            "error": errors[name],
        }
    finish(
        exact_speedup=seconds["diffusers"] / seconds["eager"],
        int8_speedup=seconds["diffusers"] / seconds["int8"],
        int8_weight_ratio=weights["int8"] / (2 * sum(parameter.numel() for parameter in stock["dit"].parameters())),
        native_speedup=seconds["native"] / seconds["eager"] if native else None,
        cases=results,
        blocks=BLOCKS,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        main(Path(scratch), cleanup)
