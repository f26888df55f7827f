"""A LoRA training step on either side, with the same weights, rank, layers and example."""

import gc
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from kohya_jobs import RANK, Job, random_weight, randomize_lora
from kohya_peers import Setting
from torch import Tensor
from torch.nn import functional

from framekiln.core.cache.batch import Batch
from framekiln.core.devices import dtype_name
from framekiln.core.families.opening import open_model
from framekiln.core.model.component import Component
from framekiln.core.model.model import Model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.accel import AccelSettings
from framekiln.core.settings.train import TrainSettings
from framekiln.core.settings.workload import Workload
from framekiln.core.train.adapter.adapter import Adapter, factor_shapes
from framekiln.core.train.choices import Choices
from framekiln.core.train.loader import SeededBatch
from framekiln.core.train.plan import plan_run
from framekiln.core.train.trainer import Trainer
from framekiln.core.weights.header import header_bytes
from framekiln.core.weights.quantized import QuantizedWeight
from framekiln.core.weights.spec import NetworkSpec


@dataclass(frozen=True)
class Side:
    step: Callable[[], float]
    """All that a trainer does for a batch, from the example in RAM to the updated LoRA. Returns the loss."""
    loss: Callable[[Tensor, Tensor], Tensor]
    """For this noise and these noise levels."""
    factors: dict[str, Tensor]
    """The LoRA's, by the peer's names."""
    facts: Callable[[], dict[str, Any]]
    """What it says that it chose."""


@dataclass(frozen=True, eq=False)
class _RandomSpec(NetworkSpec):
    """The file gives names and shapes alone."""

    device: torch.device | None = None

    def read(self, key: str) -> QuantizedWeight:
        assert self.device
        source = self.naming(key)
        name = self.checkpoint.prefix + source.key
        return QuantizedWeight(source.rows(random_weight(name, self.checkpoint.shape(source.key), self.device)), None)


def _our_model(job: Job, device: torch.device, folder: Path, memory: str) -> Model:
    """From a sparse file in the layout of the peer's network."""
    layout = {job.peer.file_prefix + key: weight.shape for key, weight in job.weightless_network().named_parameters()}
    header = header_bytes([(key, torch.bfloat16, shape) for key, shape in layout.items()], {})
    file = folder / f"{job.name}.safetensors"
    file.write_bytes(header)
    os.truncate(file, len(header) + torch.bfloat16.itemsize * sum(map(math.prod, layout.values())))

    model = open_model(file, precision=dtype_name(job.dtype))
    components = {"vae": open_model(job.tiny).components["vae"]}
    for role, spec in model.specs.items():
        settings = {field.name: getattr(spec, field.name) for field in fields(spec)}
        components[role] = Component(_RandomSpec(**settings, device=device))
    accel = AccelSettings(memory=memory, quantize="fp8_storage" if job.eight_bits else "off")
    return replace(model, components=components, accel=accel)


@contextmanager
def ours(
    job: Job, device: torch.device, *, memory: str | None = None, compiled: bool = False, self_timed: bool = False
) -> Iterator[Side]:
    """Planned, fitted and loaded as in a run. The memory preset is that of the job's card unless one is given.

    With `self_timed` it first chooses among its fast paths, as a run does. Without, all of them are on.
    """
    with tempfile.TemporaryDirectory() as folder:
        model = _our_model(job, device, Path(folder), memory or f"{job.card_gb}GB")
        trainable, report = FamilyTrainable(model, device), Report()
        plan = plan_run(trainable, TrainSettings(rank=RANK, alpha=RANK, compile_blocks=compiled))
        shapes = [shape for layer in plan.layers for shape in factor_shapes(layer.shape, plan.settings).values()]
        workload = Workload(**job.size._asdict(), trained_values=sum(map(math.prod, shapes)))
        trainable, workload = trainable.fitted(workload, report)
        settings = replace(plan.settings, gradient_checkpointing=workload.checkpointing)

        adapter = Adapter(plan.layers, settings, device)
        factors: dict[str, Tensor] = {
            f"{job.lora_name(path)}.lora_{name}.weight": factor
            for path, pair in adapter.layers.items()
            for name, factor in pair.items()
        }
        randomize_lora(factors)
        latents, caption = job.example()
        batch = Batch((Path(job.name),), latents, (caption,), torch.ones(1, 1, 1, *latents.shape[-2:]))

        with trainable.load(adapter, settings, silent, report) as network:
            trainer = Trainer(network, adapter, settings)

            def draws() -> list[SeededBatch]:
                return [SeededBatch(batch, seed=trainer.step, epoch=0, tokens=256)]

            if self_timed:
                Choices(network, []).make(lambda: trainer.probe_memory(draws()))

            def step() -> float:
                result = trainer.train_step(draws())
                assert not result.suspects, "Our step was skipped, as its loss or its gradient is not finite."
                return result.loss

            def loss(noise: Tensor, levels: Tensor) -> Tensor:
                error = network.prediction_error(latents.to(device), noise, levels, [caption], torch.Generator())
                return error.picture.square().mean()

            yield Side(step, loss, factors, lambda: asdict(report))
            trainer.release()


@contextmanager
def theirs(job: Job, device: torch.device, setting: Setting, *, compiled: bool = False) -> Iterator[Side]:
    """With the fused AdamW that --optimizer_args can ask for, and without the time that accelerate and logging take."""
    peer, net = job.peer, job.weightless_network()
    weights = {
        key: random_weight(peer.file_prefix + key, empty.shape, device).to(job.dtype)
        for key, empty in net.named_parameters()
    }
    if job.eight_bits:
        weights = peer.quantized(net.to(job.dtype), weights)
    net.requires_grad_(False).load_state_dict(weights, strict=False, assign=True)
    del weights
    net.to(device).train(setting.checkpointing)
    if setting.checkpointing:
        net.enable_gradient_checkpointing()
    if setting.swapped_blocks:
        net.enable_block_swap(setting.swapped_blocks, device)
        net.prepare_block_swap_before_forward()

    with torch.device("meta"):
        lora = peer.lora(net, RANK)
    lora.apply_to([], net, False, True)
    lora.to(job.dtype if setting.full_bf16 else torch.float32).to_empty(device=device)
    factors = dict(lora.named_parameters())
    randomize_lora(factors)
    optimizer = torch.optim.AdamW(factors.values(), lr=1e-5, fused=True)
    if compiled:  # As musubi-tuner's --compile. sd-scripts' --torch_compile takes the network whole, and far longer.
        blocks = getattr(net, peer.blocks)
        for place, block in enumerate(blocks):
            blocks[place] = torch.compile(block)
    latents, caption = job.example()

    def loss(noise: Tensor, levels: Tensor) -> Tensor:
        clean = latents.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=job.dtype == torch.bfloat16):
            velocity = peer.predict(net, torch.lerp(clean, noise, levels), levels, caption, setting)
        return functional.mse_loss(velocity.float(), noise - clean)

    def step() -> float:
        value = loss(torch.randn(latents.shape, device=device), torch.rand(1, device=device))
        value.backward()
        torch.nn.utils.clip_grad_norm_(factors.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    yield Side(step, loss, factors, dict)


def free_memory() -> None:
    """Of a side that is no longer referred to. A peer's layers and their LoRAs refer to each other."""
    gc.collect()
    torch.cuda.empty_cache()
