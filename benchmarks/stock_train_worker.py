"""Runs one trainer of stock_train.py in the host's environment. It stops after each step, until it is asked again."""

import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy.cli_args
import harness
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

comfy.cli_args.args.cpu = not torch.cuda.is_available()
logging.disable(logging.WARNING)
_spec = importlib.util.spec_from_file_location("framekiln", Path(__file__).resolve().parents[1] / "__init__.py")
assert _spec
sys.modules["framekiln"] = importlib.util.module_from_spec(_spec)

import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
import comfy.utils  # noqa: E402
from comfy_extras import nodes_train  # noqa: E402

from framekiln.core.pipeline.training import train_lora  # noqa: E402
from framekiln.core.progress import silent  # noqa: E402
from framekiln.core.report import Report  # noqa: E402
from framekiln.core.settings.train import TrainSettings  # noqa: E402
from framekiln.core.train.adapter.adapter import Adapter  # noqa: E402
from framekiln.core.train.plan import plan_run  # noqa: E402
from framekiln.nodes.host.stock import conditioning  # noqa: E402
from framekiln.nodes.host.stock.encoders import StockEncoders  # noqa: E402
from framekiln.nodes.host.stock.graph_cache import from_graph  # noqa: E402
from framekiln.nodes.host.stock.model import StockModel  # noqa: E402
from framekiln.nodes.host.stock.structure import adaptable_layers  # noqa: E402
from framekiln.nodes.host.stock.trainable import StockTrainable  # noqa: E402

WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 2}
TEXT = (1, 512, 4096)
DTYPE, DTYPE_NAME = (torch.bfloat16, "bf16") if torch.cuda.is_available() else (torch.float32, "fp32")
SIGMA = 0.5
STEPS = 10_000
VAE = SimpleNamespace(
    first_stage_model=True,
    latent_channels=16,
    downscale_ratio=(lambda frames: (frames + 3) // 4, 8, 8),
    upscale_ratio=(lambda frames: frames * 4 - 3, 8, 8),
    spacial_compression_encode=lambda: 8,
    temporal_compression_decode=lambda: 4,
)
"""Its geometry alone, as the latent is given."""


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def write_model(file: Path) -> None:
    config = comfy.supported_models.WAN21_T2V(dict(WAN))
    config.set_inference_dtype(DTYPE, None)
    tensors = config.get_model({}).diffusion_model.state_dict()
    for seed, (name, tensor) in enumerate(tensors.items()):
        spread = 0.7 * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
        tensor.copy_(noise(*tensor.shape, seed=seed) * spread + ("norm" in name and name.endswith("weight")))
    save_file(tensors, file)


def shared_start(factors: Sequence[Tensor]) -> None:
    for seed, factor in enumerate(factors):
        factor.data.copy_(noise(*factor.shape, seed=seed) * 0.1)


def flat_gradient(factors: Sequence[Tensor]) -> Tensor:
    return torch.cat([factor.grad.flatten() for factor in factors if factor.grad is not None]).cpu()


class Turns:
    """Answers the last request at the end of an optimizer step, and waits for the next."""

    def __init__(self) -> None:
        self.answer: Any = None
        self._meter = ExitStack()
        _, self.file = self._request()

    def after_step(self, *_: Any) -> None:
        harness.synchronize()
        self._meter.close()
        torch.save(self.answer, self.file)
        self.answer = None
        print("done", file=sys.__stdout__, flush=True)
        if self._request()[0] == "measured_step":
            self._meter.enter_context(harness.noting_peak(lambda peak: setattr(self, "answer", peak)))

    @staticmethod
    def _request() -> list[str]:
        return (sys.stdin.readline() or sys.exit()).strip().split(" ", 1)


def train_ours(model: Any, latent: Tensor, prompt: list[Any], rank: int, turns: Turns) -> None:
    trainable = StockTrainable(StockEncoders(stock := StockModel(model, object(), VAE)))
    settings = TrainSettings(steps=STEPS, rank=rank, alpha=1.0, save_every=0)  # The node's alpha is always 1.
    plan = plan_run(trainable, settings)
    device = trainable.device
    with torch.inference_mode(False):
        adapter = Adapter(plan.layers, plan.settings, device)
        shared_start(factors := [pair[side] for pair in adapter.layers.values() for side in ("down", "up")])
        rows = [each.to(device, copy=True) for each in (latent, noise(*latent.shape, seed=1), torch.tensor([SIGMA]))]
        entry = {name: value.to(device) for name, value in conditioning.to_entry(prompt, "").items()}
        with trainable.load(adapter, TrainSettings(), silent, Report()) as network:
            error = network.prediction_error(rows[0], rows[1], rows[2], [entry], torch.Generator()).picture
            (error * SIGMA).square().mean().backward()  # The node's loss is on the clean estimate.
    turns.answer = flat_gradient(factors)
    cache = from_graph(Path("cache"), [{"samples": latent}], [prompt], None, 1).for_model(stock)
    train_lora(trainable, cache, settings, Path("run"))


@contextmanager
def on_our_layers(model: Any, factors: list[Tensor]) -> Iterator[None]:
    """The node would also train the embeddings, the head, every norm and every bias."""
    paths = [f"diffusion_model.{layer.path}" for layer in adaptable_layers(model.model.diffusion_model)]

    def narrowed(setup: Any) -> Any:
        def call(patcher: Any, *args: Any) -> Any:
            layers = [(path, patcher.model.get_submodule(path)) for path in paths]
            seen = [(path, SimpleNamespace(weight_function=[], weight=layer.weight)) for path, layer in layers]
            with mock.patch.object(patcher.model, "named_modules", lambda: seen):
                tensors, *others = setup(patcher, *args)
            for path in paths:
                tensors[f"{path}.alpha"].requires_grad_(False)
            factors.extend(tensors[f"{path}.lora_{side}.weight"] for path in paths for side in ("down", "up"))
            shared_start(factors)
            return tensors, *others

        return call

    names = ("_setup_lora_adapters", "_setup_lora_adapters_bypass")
    with mock.patch.multiple(nodes_train, **{name: narrowed(getattr(nodes_train, name)) for name in names}):
        yield


def train_hosts(model: Any, latent: Tensor, prompt: list[Any], rank: int, turns: Turns, bypass: bool) -> None:
    factors: list[Tensor] = []
    own = nodes_train.TrainSampler.fwd_bwd

    def first_step(sampler: Any, net: Any, sigmas: Tensor, drawn: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nodes_train.TrainSampler.fwd_bwd = own
        fixed = noise(*drawn.shape, seed=1).to(drawn)
        loss = own(sampler, net, torch.full_like(sigmas, SIGMA), fixed, *args, **kwargs)
        turns.answer = flat_gradient(factors)
        return loss

    nodes_train.TrainSampler.fwd_bwd = first_step
    inputs = {
        "model": model,
        "latents": {"samples": latent},
        "positive": prompt,
        "batch_size": 1,
        "steps": STEPS,
        "grad_accumulation_steps": 1,
        "learning_rate": 2e-4,
        "rank": rank,
        "optimizer": "AdamW",
        "loss_function": "MSE",
        "seed": 0,
        "training_dtype": DTYPE_NAME,
        "lora_dtype": "fp32",
        "quantized_backward": False,
        "algorithm": "LoRA",
        "gradient_checkpointing": True,
        "checkpoint_depth": 1,
        "offloading": False,
        "existing_lora": "[None]",
        "bucket_mode": False,
        "bypass_mode": bypass,
    }
    with on_our_layers(model, factors):
        nodes_train.TrainLoraNode.execute(**{name: [value] for name, value in inputs.items()})


@torch.inference_mode()
def start(turns: Turns, trainer: str, file: str, side: int, frames: int, rank: int) -> None:
    """Its answer is the gradient at a start and a noise that all trainers share."""
    if not Path(file).exists():
        write_model(Path(file))
    model = comfy.sd.load_diffusion_model(file, {"dtype": DTYPE})
    latent, prompt = noise(1, 16, (frames + 3) // 4, side // 8, side // 8), [[noise(*TEXT), {"pooled_output": None}]]
    register_optimizer_step_post_hook(turns.after_step)
    if trainer == "framekiln":
        train_ours(model, latent, prompt, rank, turns)
    else:
        train_hosts(model, latent, prompt, rank, turns, bypass=trainer == "host_bypass")


torch.set_num_threads(int(sys.argv[1]))
comfy.utils.set_progress_bar_enabled(False)
with redirect_stdout(sys.stderr):
    _turns = Turns()
    start(_turns, **torch.load(_turns.file, weights_only=True))
