"""The adaptive step cache around any of the host's samplers. It sees the guided model as the sampler does."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import comfy.model_sampling
import torch
from torch import Tensor

from ...core.accel.step_cache.adapted import Adapted
from ...core.accel.step_cache.response import Denoise
from ...core.report import Report
from ...core.settings.accel import StepCacheSettings

_AFTER_GUIDANCE = "sampler_post_cfg_function"
_Answer = Callable[[Tensor, float, Callable[[Tensor], Tensor]], Tensor]


class _Model:
    """What a sampler calls in place of the host's model.

    A CFG++ sampler reads the negative prompt's estimate through a hook that it adds to the options. Such hooks are
    called here, so that they see skipped calls too.
    """

    def __init__(self, real: Any, options: dict[str, Any], answer: _Answer) -> None:
        self._real = real
        self._hooks = list(options.get(_AFTER_GUIDANCE, ()))
        self._answer = answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, x: Tensor, sigma: Tensor, *args: Any, model_options: dict[str, Any], **others: Any) -> Tensor:
        added = model_options.get(_AFTER_GUIDANCE, [])[len(self._hooks) :]
        negative = []

        def listen(guidance: dict[str, Any]) -> Tensor:
            negative.append(guidance["uncond_denoised"])
            return guidance["denoised"]

        def compute(latent: Tensor) -> Tensor:
            options = model_options | {_AFTER_GUIDANCE: [*self._hooks, listen]} if added else model_options
            return torch.stack([self._real(latent, sigma, *args, model_options=options, **others), *negative])

        estimates = self._answer(x, sigma.flatten()[0].item(), compute)
        guided = estimates[0]
        for hook in added:
            guided = hook({"denoised": guided, "uncond_denoised": estimates[-1], "input": x, "sigma": sigma})
        return guided


@dataclass
class AdaptiveSampling:
    """For one sampling call."""

    settings: StepCacheSettings
    report: Report
    guider: Any
    conditioning: Callable[[float], Hashable]
    streams: Sequence[Sequence[int]]
    computed_steps: int = 0

    def around(self, sampler: Any) -> Any:
        """A copy of the SAMPLER."""
        adapted = copy.copy(sampler)
        adapted.sampler_function = wraps(sampler.sampler_function)(partial(self._sample, sampler.sampler_function))
        return adapted

    def _sample(
        self, function: Any, model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], **others: Any
    ) -> Tensor:
        options = extra_args["model_options"]

        def trial(denoise: Denoise, start: Tensor, levels: Sequence[float]) -> Tensor:
            stand_in = _Model(model, options, lambda latent, level, compute: denoise(latent, level))
            arguments = extra_args | {"model_options": dict(options)}
            quiet = others | {"callback": None, "disable": True}
            return function(stand_in, start, torch.tensor(levels), extra_args=arguments, **quiet)

        sampling = self.guider.model_patcher.get_model_object("model_sampling")
        cache = Adapted(
            self.settings,
            trial,
            sigmas.tolist(),
            self.report,
            isinstance(sampling, comfy.model_sampling.CONST),
            self.conditioning,
            self.streams,
            extra_args.get("denoise_mask"),
        )
        try:
            result = function(_Model(model, options, cache.estimate), x, sigmas, extra_args=extra_args, **others)
            self.computed_steps = cache.computed_steps
            return cache.finish(result)
        finally:
            cache.release()  # The host keeps a failed job's traceback, and with it this call.
