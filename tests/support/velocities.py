"""One call of a DiT, on inputs that the stock model takes too."""

import kit
import torch

from framekiln.core.families.anima.denoiser import Context
from framekiln.core.report import Report


def inputs(model):
    generator = torch.Generator().manual_seed(0)
    latent, text = ((16, 1, 4, 6), (512, 1024)) if model.family.name == "anima" else ((32, 2, 3, 4), (5, 64))
    return {name: torch.randn(1, *shape, generator=generator) for name, shape in (("latent", latent), ("text", text))}


@torch.no_grad()
def velocity(model, loaded):
    denoiser, given = model.family.denoiser(loaded, Report()), inputs(model)
    anima = model.family.name == "anima"
    prepared = Context(given["text"], None) if anima else denoiser.prepare([{"states": given["text"][0]}])
    return denoiser(given["latent"], torch.tensor([0.5]), prepared)


def output_of(model):
    with model.use(["dit"], kit.CPU) as loaded:
        return velocity(model, loaded)
