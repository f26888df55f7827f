"""Reads one model's description a line, and answers with a line of figures. Runs in the host's environment."""

import json
import logging
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from itertools import cycle
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent))

import torch
from stock_cases import Case, distance, nested, seeded, state

# isort: split
import comfy.sample
import comfy.sd
import comfy.utils
from comfyui_version import __version__
from pack.core.accel import recompute
from pack.core.accel.kept_outputs import Keep
from pack.core.report import Report
from pack.core.settings.accel import StepCacheSettings
from pack.nodes.host.step_cache import with_step_cache
from pack.nodes.host.stock import session


def kept_changes_nothing(case, adapter):
    """With the blocks keeping their products' outputs and everything, in turn."""
    factors, levels = list(adapter.parameters.values()), [Keep.PRODUCTS, Keep.EVERYTHING]
    with (
        mock.patch.object(session, "free_bytes", lambda device: 2**34),
        mock.patch.object(recompute, "fill", lambda blocks, *_: dict(zip(blocks, cycle(levels), strict=False))),
        case.training(adapter, report=(report := Report())) as network,
    ):
        whole, kept = (torch.autograd.grad(case.our_error(network)[1], factors, materialize_grads=True) for _ in levels)
    return all(map(torch.equal, whole, kept)) and "products' outputs" in report.engaged["selective recompute"]


@torch.inference_mode()
def step_cache_errors(case):
    """For each sampler and stream: of 8 of 16 steps under the adaptive method, and of simply 8 steps."""

    def streams(patcher, sampler, steps):
        noise = nested([torch.randn(stream.shape, generator=seeded(5)) for stream in case.streams])
        inputs = (case.conditioning, case.conditioning, case.latent["samples"])
        latent = comfy.sample.sample(
            patcher, noise, steps, 1.0, sampler, "simple", *inputs, noise_mask=case.mask, disable_pbar=True, seed=0
        )
        return latent.unbind() if latent.is_nested else [latent]

    plain = case.stock.patcher
    cached, errors = with_step_cache(plain, StepCacheSettings("adaptive", budget=8), None), []
    sampling = plain.get_model_object("model_sampling")
    # With random weights the timestep's fast sinusoids make the estimate white noise, unlike any trained model's.
    with mock.patch.object(sampling, "timestep", lambda sigma, real=sampling.timestep: real(sigma) / 1000):
        for sampler in ("euler", "euler_ancestral"):
            runs = streams(plain, sampler, 16), streams(cached, sampler, 16), streams(plain, sampler, 8)
            errors += [(distance(ours, full), distance(fewer, full)) for full, ours, fewer in zip(*runs, strict=True)]
    return errors


def figures(spec, folder):
    case = Case.of(spec, folder)
    untouched, loss_before = case.hosts_error()
    before = state(case.stock.patcher)
    adapter = case.adapter()
    found = {"gradient errors": case.gradient_errors(adapter)}
    found["kept changes nothing"] = kept_changes_nothing(case, adapter)

    trained = case.train(steps=12, rank=4, learning_rate=3e-3, min_timestep=500, max_timestep=700)
    with torch.inference_mode():
        lora = comfy.utils.load_torch_file(str(trained.run.lora))
        merged = comfy.sd.load_lora_for_models(case.stock.patcher, None, lora, 1.0, 0)[0]
    found["report"] = trained.report.engaged
    found["losses"] = [loss_before.item(), case.on(merged).hosts_error()[1].item()]
    found["keys"] = [len(merged.patches), len({key.partition(".")[0] for key in lora}), len(adapter.layers)]

    with case.training(adapter) as network, torch.no_grad():
        ours = case.our_error(network)[0]
    loaded = case.on(case.stock.with_lora(adapter.export()).patcher).hosts_error()[0]
    found["loader error"] = distance(loaded - untouched, ours - untouched)
    found["step cache"] = step_cache_errors(case)
    found["samples as before"] = torch.equal(case.hosts_error()[0], untouched)
    found["changed"] = [name for name, value in state(case.stock.patcher).items() if value != before[name]]
    return found


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps(__version__), flush=True)
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
            try:
                answer = figures(json.loads(line), Path(scratch))
            except Exception:
                answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
