"""Checks on a few blocks of a diffusion model, which is loaded, sampled and trained as in any run."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..accel.compile import fused_projections
from ..accel.recompute import Room
from ..cache.encoders import Tensors
from ..families.hunyuan15.trim import Streams
from ..model.model import Model
from ..patching import patched
from ..pipeline.trainable import FamilyTrainable
from ..report import Report
from ..settings.train import TrainSettings
from ..train.adapter.adapter import Adapter
from . import models
from .bench import Bench, CannotRunError, FaultError, Measured, Setup, Work, require_engaged

_LEVEL = 0.6
_PROMPT = 20
"""Tokens."""
_LOSS_SCALE = 2.0**10
"""Keeps fp16's gradients in range."""
_PADDED = {"text": 1000, "glyphs": 256, "image": 729}
"""The tokens that HunyuanVideo 1.5's own pipeline attends to, whatever the prompt."""
_OFFLOAD = ("dit offload", "pinned offload")

Path = Callable[..., Setup]


def computed_once(bench: Bench) -> None:
    report = Report()
    fast = bench.measure(sampling(bench, models.anima(bench), report))
    require_engaged(report, "computed once")
    plain = bench.measure(sampling(bench, models.anima(bench, tier="off"), Report()))
    bench.compare(fast, plain, reference(bench, sampling))


def fused_qkv(bench: Bench) -> None:
    model = models.anima(bench)
    if model.placement(bench.device).conversion("dit", model.components["dit"]):
        raise CannotRunError("this card computes in fp32 from 16-bit weights, which are not fused")
    against_plain(bench, sampling, ["fused QKV"], model, fused=True)


def offload_in_sampling(bench: Bench) -> None:
    against_plain(bench, sampling, _OFFLOAD, models.anima(bench, offload_blocks=2))


def offload_in_training(bench: Bench) -> None:
    against_plain(bench, training, _OFFLOAD, models.anima(bench, offload_blocks=2))


def selective_recompute(bench: Bench) -> None:
    """With room for attention's and the products' outputs. The plain path recomputes every block whole."""
    model, room = models.anima(bench, memory="8GB"), Room(lambda _: sys.maxsize, everything=None)
    report = against_plain(bench, training, ["selective recompute", "kept outputs"], model, room=room)
    if "products' outputs" not in (how := report.engaged["selective recompute"]):
        raise FaultError(f"The run kept too little: {how}.")


def compiled_sampling(bench: Bench) -> None:
    with _compiler(bench):
        against_plain(bench, sampling, ["compile"], models.anima(bench, tier="compile"))


def compiled_training(bench: Bench) -> None:
    with _compiler(bench):
        against_plain(bench, training, ["compile"], models.anima(bench), compile_blocks=True)


def trim(bench: Bench) -> None:
    report = Report()
    fast = bench.measure(_padded_sampling(bench, models.hunyuan(bench), report))
    require_engaged(report, "trim")
    masked = models.hunyuan(bench, tier="off")
    plain = bench.measure(_padded_sampling(bench, masked, Report()))
    bench.compare(fast, plain, bench.result(_padded_sampling(bench, replace(masked, precision="fp32"), Report())))


def against_plain(bench: Bench, path: Path, features: Sequence[str], model: Model, **options: Any) -> Report:
    report = Report()
    fast = bench.measure(path(bench, model, report, **options))
    require_engaged(report, *features)
    bench.compare(fast, plain(bench, path), reference(bench, path))
    return report


def plain(bench: Bench, path: Path) -> Measured:
    return bench.once((path, "plain"), lambda: bench.measure(path(bench, models.anima(bench), Report())))


def reference(bench: Bench, path: Path) -> list[Tensor]:
    """In fp32, with every accelerator off."""
    model = replace(models.anima(bench, tier="off"), precision="fp32")
    return bench.once((path, "reference"), lambda: bench.result(path(bench, model, Report())))


@contextmanager
def sampling(bench: Bench, model: Model, report: Report, *, fused: bool = False) -> Iterator[Work]:
    """One step's velocity."""
    latent, condition = _picture(bench, model)
    level = torch.full((1,), _LEVEL, device=bench.device)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        roles = model.family.denoiser_roles
        loaded = stack.enter_context(model.use(roles, bench.device, bench.progress, keep=False, report=report))
        if fused:  # Its tier would compile and autotune as well.
            stack.enter_context(fused_projections(loaded.nets["dit"], report))
        denoiser = model.family.denoiser(loaded, report)
        prepared = denoiser.prepare([condition])
        yield lambda: [denoiser(latent, level, prepared)]


@contextmanager
def training(bench: Bench, model: Model, report: Report, room: Room | None = None, **options: Any) -> Iterator[Work]:
    """One step's prediction, and the gradients of a LoRA on every layer, block by block."""
    latent, condition = _picture(bench, model)
    noise, levels = bench.normal(*latent.shape, seed=2).to(bench.device), torch.full((1,), _LEVEL)
    trainable = FamilyTrainable(model, bench.device)
    settings = TrainSettings(rank=16, **options).filled(model.defaults)
    adapter = Adapter(layers := trainable.layers(), settings, bench.device)
    blocks: dict[int, list[Tensor]] = {}
    for seed, layer in enumerate(layers):
        factors = adapter.layers[layer.path]
        factors["up"].data.copy_(bench.normal(*factors["up"].shape, seed=seed) / 32)  # At zero, `down` has no gradient.
        blocks.setdefault(layer.block, []).extend(factors.values())

    def step() -> list[Tensor]:
        for factor in adapter.parameters.values():
            factor.grad = None
        error = network.prediction_error(latent, noise, levels, [condition], torch.Generator()).picture
        (error.square().mean() * _LOSS_SCALE).backward()
        gradients = [torch.cat([_gradient(factor) for factor in factors]) for factors in blocks.values()]
        return [error + noise - latent, *gradients]

    with (
        trainable.load(adapter, settings, bench.progress, report) as network,
        patched(network.rooms, of=lambda _: ("this picture", lambda: room)) if room else nullcontext(),
    ):
        yield step


def _gradient(factor: Tensor) -> Tensor:
    return (torch.zeros_like(factor) if factor.grad is None else factor.grad).flatten()


def _picture(bench: Bench, model: Model) -> tuple[Tensor, Tensors]:
    side = bench.size(1024, 128)
    bench.figures["size"] = f"3 Anima blocks of width {models.heads(bench) * models.HEAD_SIZE} at {side} px"
    latent = bench.normal(1, *model.family.latent_shape(model.spec("vae"), 1, side, side))
    states = bench.normal(_PROMPT, model.spec("adapter").settings.source_dim, seed=1)
    return latent.to(bench.device), {"states": states, "t5_ids": torch.arange(_PROMPT, dtype=torch.int32)}


@contextmanager
def _padded_sampling(bench: Bench, model: Model, report: Report) -> Iterator[Work]:
    frames, height, width = bench.size((9, 480, 848), (5, 64, 64))
    blocks = f"1 HunyuanVideo 1.5 block of width {models.heads(bench) * models.HEAD_SIZE}"
    bench.figures["size"] = f"{blocks} at {width}x{height}, {frames} frames"
    latent = bench.normal(1, *model.family.latent_shape(model.spec("vae"), frames, height, width)).to(bench.device)
    level = torch.full((1,), _LEVEL, device=bench.device)
    config, dtype = model.spec("dit").settings, model.dtype(bench.device)
    streams = Streams(
        bench.normal(1, _PADDED["text"], config.text_embed_dim, seed=1).to(dtype),
        torch.arange(_PADDED["text"])[None] < _PROMPT,
        bench.normal(1, _PADDED["glyphs"], config.text_embed_2_dim, seed=2).to(dtype),
        torch.arange(_PADDED["glyphs"])[None] < _PROMPT // 2,
        torch.zeros(1, _PADDED["image"], config.image_embed_dim, dtype=dtype),
    )
    with torch.inference_mode(), model.use(["dit"], bench.device, bench.progress, keep=False, report=report) as loaded:
        denoiser: Any = model.family.denoiser(loaded, report)
        prepared = denoiser.prepare_streams(streams)
        yield lambda: [denoiser(latent, level, prepared)]


@contextmanager
def _compiler(bench: Bench) -> Iterator[None]:
    """Without the pool of worker processes that Inductor would leave running, and with no error passed over."""
    if bench.device.type != "cpu" and not find_spec("triton"):
        raise CannotRunError("Triton is not installed")
    if (0, 0) < bench.hardware.capability < (7, 5):
        raise CannotRunError("Triton needs an NVIDIA card from the RTX 20 series on")
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    if dynamo.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        raise CannotRunError("torch.compile is turned off in this process")
    with inductor.patch(compile_threads=1), dynamo.patch(suppress_errors=False):
        yield
