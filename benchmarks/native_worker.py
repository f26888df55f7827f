"""Runs in the host's environment, and does what native.py asks."""

import logging
import sys
from contextlib import redirect_stdout
from typing import Any

import comfy.cli_args
import harness
import torch

comfy.cli_args.args.cpu = not torch.cuda.is_available()
logging.disable(logging.WARNING)  # The host lists every block that a shallow stack lacks.
held: dict[str, Any] = {}


def load(file: str, blocks: int | None = None) -> None:
    """The host assumes Anima's published depth, so a shallower stack is cut to size."""
    import comfy.model_management
    import comfy.sd

    held["model"] = model = comfy.sd.load_diffusion_model(file)
    if blocks:
        model.model.diffusion_model.blocks = model.model.diffusion_model.blocks[:blocks]
    comfy.model_management.load_models_gpu([model], force_full_load=True)


def prepare(latent: torch.Tensor, time: torch.Tensor, text: torch.Tensor, t5_ids: torch.Tensor | None = None) -> None:
    """Anima's adapter runs here, once per prompt, as it does under KSampler."""
    model = held["model"]
    net, dtype = model.model.diffusion_model, model.model.get_dtype_inference()
    latent, text = latent.to(model.load_device, dtype), text.to(model.load_device, dtype)
    context = text if t5_ids is None else net.preprocess_text_embeds(text, t5_ids.to(model.load_device))
    held["forward"] = lambda: net(latent, time.to(model.load_device), context, transformer_options={})


def forward() -> torch.Tensor:
    return held["forward"]().float().cpu()


def peak_bytes() -> int:
    return harness.peak_bytes(held["forward"])


def easycache(
    texts: list[torch.Tensor],
    seed: int,
    shape: list[int],
    sigmas: list[float],
    cfg: float,
    threshold: float,
    start: float,
    end: float,
) -> tuple[torch.Tensor, int]:
    """The latent under the stock EasyCache node, and how many steps it computed."""
    import comfy.sample
    import comfy.samplers
    from comfy_extras.nodes_easycache import EasyCacheNode

    model, calls = EasyCacheNode.execute(held["model"], threshold, start, end, False)[0], []
    empty, conditions = torch.zeros(shape), [[[text[None], {"pooled_output": None}]] for text in texts]
    first_block = model.model.diffusion_model.double_blocks[0]
    with first_block.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(len(kwargs["img"])), with_kwargs=True
    ):
        noise, euler = comfy.sample.prepare_noise(empty, seed), comfy.samplers.sampler_object("euler")
        latent = comfy.sample.sample_custom(
            model, noise, cfg, euler, torch.tensor(sigmas), *conditions, empty, disable_pbar=True
        )
    return latent.cpu(), sum(calls) // (2 * shape[0])


def serve() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    functions: dict[str, Any] = {
        function.__name__: function for function in (load, prepare, forward, peak_bytes, easycache)
    }
    for line in sys.stdin:
        name, file = line.strip().split(" ", 1)
        with torch.inference_mode(), redirect_stdout(sys.stderr):
            torch.save(functions[name](**torch.load(file, weights_only=True)), file)
        print("done", flush=True)


serve()
