"""Sampling and one backward pass under given accelerators."""

from dataclasses import replace

import torch
from kit import CPU, adapter_for

from framekiln.core.cache.batch import Batch
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.accel import AccelSettings
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.objective import training_loss


def accelerated(model, **settings):
    return replace(model, accel=AccelSettings(**settings))


def sampled(model, device=CPU, profiles=None, **request):
    return sample(model, Request(**{"prompt": "a red circle", "steps": 4} | request), device, profiles=profiles)


def lora_gradients(model, device=CPU, report=None, loss_scale=1):
    """Of a LoRA whose factors are all non-zero, on a batch of two captions of unequal length."""
    with model.use(model.family.text_roles, device) as loaded:
        texts = tuple(model.family.encode_text(loaded, text) for text in ("a red circle", "a big blue square"))
    generator, report = torch.Generator().manual_seed(0), report or Report()
    shape = model.family.latent_shape(model.spec("vae"), model.defaults.frames, 64, 64)
    batch = Batch((), torch.randn(2, *shape, generator=generator), texts, torch.ones(1))
    adapter = adapter_for(model, TrainSettings(rank=2), device)
    for parameter in adapter.parameters.values():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 50)
    with FamilyTrainable(model, device).load(adapter, TrainSettings(), silent, report) as network:
        (loss_scale * training_loss(network, batch, torch.tensor([0.3, 0.8]), generator)).backward()
        # Nothing reads the last block's context, so some of its layers get no gradient.
        return (
            torch.cat([p.grad.flatten().cpu() for p in adapter.parameters.values() if p.grad is not None]) / loss_scale
        )


def error(ours, right):
    return ((ours - right).norm() / right.norm()).item()
