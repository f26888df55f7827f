"""google/ddpm-cifar10-32 as a MODEL of the host, read as the eps model that it is or as a flow model."""

import math
from collections.abc import Callable
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.sample
import comfy.samplers
import comfy.supported_models_base
import numpy as np
import torch
from comfy import patcher_extension
from comfy.k_diffusion.sampling import get_sigmas_karras
from diffusers import UNet2DModel
from harness import DEVICE
from torch import Tensor

from framekiln.core import schedule

Forward = Callable[[Tensor, float], Tensor]
_KEPT = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
_RATIOS = np.sqrt((1 - _KEPT) / _KEPT)
"""Of noise to signal, at each of the model's timesteps."""
_SHIFT = 2
_FLOW_START = 0.93
"""The model was not trained on pure noise."""


class Net(torch.nn.Module):
    """A peer takes the place of `output`."""

    dtype = torch.float32

    def __init__(self, flow: bool) -> None:
        super().__init__()
        self.flow = flow
        unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
        self.unet = unet.eval().to(memory_format=torch.channels_last)
        self.output: Forward = self.plain
        self.calls = 0
        """Passes through the blocks."""

    def forward(self, x: Tensor, time: Tensor, context: Tensor, transformer_options: dict, **others: Any) -> Tensor:
        wrappers = patcher_extension.get_all_wrappers(patcher_extension.WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = patcher_extension.WrapperExecutor.new_class_executor(
            lambda x, time, *others: self.output(x, float(time[0])), self, wrappers
        )
        return executor.execute(x.clone(), time, context, transformer_options)  # EasyCache adds to it in place.

    def plain(self, x: Tensor, time: float) -> Tensor:
        self.calls += 1
        return self.from_noise(self.unet(*self.inputs(x, time)).sample, x, time)

    def inputs(self, x: Tensor, time: float) -> tuple[Tensor, Tensor]:
        if self.flow:
            level = time / 1000
            x = x / math.hypot(level, 1 - level)
            time = np.interp(math.log(level / (1 - level)), np.log(_RATIOS), np.arange(1000))
        return x.contiguous(memory_format=torch.channels_last), torch.tensor([time], device=x.device)

    def level(self, time: float) -> float:
        """As a flow model counts it."""
        return time / 1000 if self.flow else 1 / (1 + 1 / _RATIOS[round(time)])

    def from_noise(self, noise: Tensor, x: Tensor, time: float) -> Tensor:
        level = time / 1000
        return (noise - (x - level * noise) / (1 - level) if self.flow else noise).contiguous()

    def from_features(self, features: Tensor, x: Tensor, time: float) -> Tensor:
        """The head alone, on the last block's output."""
        unet = self.unet
        return self.from_noise(unet.conv_out(unet.conv_act(unet.conv_norm_out(features))), x, time)

    def features(self, x: Tensor, time: float) -> Tensor:
        seen = []
        with self.unet.conv_norm_out.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])):
            self.plain(x, time)
        return seen[0]


class _Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3


class _Ddpm(comfy.supported_models_base.BASE):
    latent_format = _Pixels


def build(flow: bool) -> Any:
    config = _Ddpm({"disable_unet_model_creation": True})
    config.sampling_settings = {"shift": _SHIFT} if flow else {}
    model = comfy.model_base.BaseModel(config, comfy.model_base.ModelType["FLOW" if flow else "EPS"])
    model.diffusion_model = Net(flow)
    if not flow:
        model.model_sampling.set_sigmas(torch.tensor(_RATIOS))
    return comfy.model_patcher.ModelPatcher(model, DEVICE, DEVICE)


def sample(patcher: Any, sampler: str, steps: int, seed: int, pictures: int) -> tuple[Tensor, int]:
    """Pixels in 0..1, and the model calls. A batch begins with the pictures of any smaller one."""
    net = patcher.model.diffusion_model
    if net.flow:
        sigmas = schedule.shifted(torch.linspace(_FLOW_START, 0, steps + 1), _SHIFT)
    else:
        sigmas = get_sigmas_karras(steps, 0.03, 14.6)
    noise = torch.randn(pictures, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    prompt = [[torch.zeros(1, 1, 8), {}]]
    net.calls = 0
    latent = comfy.sample.sample_custom(
        patcher,
        noise,
        1.0,
        comfy.samplers.sampler_object(sampler),
        sigmas,
        prompt,
        prompt,
        torch.zeros_like(noise),
        disable_pbar=True,
        seed=seed,
    )
    return latent.clamp(-1, 1).add(1).div(2), net.calls
