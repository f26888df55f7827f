"""The step cache as a patch on a native MODEL.

The MODEL carries one stateless wrapper. Each sampling call gets a new `_Call`, whose wrappers go into the host's
per-call copy of the options and vanish with it. Steps are told by their noise level, never by counting calls.
The adaptive method needs no such wrappers: it goes around the sampler.
"""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.accel.step_cache import policy
from ...core.accel.step_cache.profiles import ProfileFile
from ...core.accel.step_cache.run import StepCacheRun
from ...core.errors import KilnError
from ...core.report import Report
from ...core.settings.accel import CACHE_REPLACED, StepCacheSettings
from . import block_stack, folders, results
from .adaptive_cache import AdaptiveSampling
from .cache_comparison import compare
from .display import shown, to_tensor
from .identity import weights_identity

KEY = "framekiln_step_cache"
_NEAR = 0.02
"""A call belongs to a step if it is within this share of the step's width: some samplers nudge the first level."""


_ARGUMENTS = ("noise", "latent_image", "sampler", "sigmas", "denoise_mask", "callback", "disable_pbar", "seed")


def with_step_cache(patcher: Any, settings: StepCacheSettings, node_id: str | None, vae: Any = None) -> Any:
    """A clone. A second such node replaces the first. With a `vae`, every sampling call is compared."""
    try:
        from comfy.patcher_extension import WrappersMP

        outer = WrappersMP.OUTER_SAMPLE
        _ = WrappersMP.PREDICT_NOISE, WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL  # Needed once sampling starts.
    except (ImportError, AttributeError) as error:
        raise KilnError("This ComfyUI lacks the hooks that the step cache needs: use ComfyUI 0.29 or later.") from error
    clone = patcher.clone()
    replaced = bool(clone.get_wrappers(outer, KEY))
    clone.remove_wrappers_with_key(outer, KEY)
    clone.add_wrapper_with_key(outer, KEY, _Patch(settings, node_id, replaced, vae))
    return clone


@dataclass(frozen=True, eq=False)
class _Patch:
    settings: StepCacheSettings
    node_id: str | None
    replaced: bool
    vae: Any

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        guider, report = executor.class_obj, Report()
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs

        def sample(**changes: Any) -> Any:
            """Other packs' wrappers expect each argument where the host put it."""
            placed = [changes.pop(name, value) for name, value in zip(_ARGUMENTS, args, strict=False)]
            return executor(*placed, *args[len(placed) :], **kwargs | changes)

        if self.replaced:
            report.note(CACHE_REPLACED)
        cached = partial(self._cached, guider, sample, given, report)
        if self.vae is not None and len(given["sigmas"]) < 3:
            report.not_engaged["compare"] = "there are no fewer steps to compare with"
        if self.vae is None or "compare" in report.not_engaged:
            output, _ = cached()
            self._tell("\n".join(report.lines()))
            return output
        shapes = given.get("latent_shapes") or ()
        comparison = compare(guider, partial(sample, callback=None), cached, given["sigmas"], shapes, self.vae)
        pictures = shown("", to_tensor([comparison.picture]))["images"]
        self._tell("\n".join([*comparison.lines, *report.lines()]), [dict(picture) for picture in pictures])
        return comparison.latent

    def _cached(self, guider: Any, sample: Any, given: dict[str, Any], report: Report) -> tuple[Any, int]:
        """The sample, and how many steps were computed for it."""
        settings, sigmas = self.settings, given["sigmas"].tolist()
        if why := _objection(settings, guider, given["sampler"]):
            report.not_engaged[settings.method] = why
            return sample(), len(sigmas) - 1
        if settings.method != "adaptive":
            return _calibrated(settings, guider, sample, sigmas, report)
        if not policy.engages(settings, sigmas, report):
            return sample(), len(sigmas) - 1

        def in_force(level: float) -> Hashable:
            return _active(list(guider.conds.values()), torch.tensor([level]))

        sampling = AdaptiveSampling(settings, report, guider, in_force, given.get("latent_shapes") or ())
        return sample(sampler=sampling.around(given["sampler"])), sampling.computed_steps

    def _tell(self, text: str, pictures: list[dict[str, str]] | None = None) -> None:
        """In the log, and on the node."""
        logging.getLogger(__name__).info("Framekiln %s", text)
        if self.node_id is not None:
            results.tell(self.node_id, text, pictures or [])


def _calibrated(
    settings: StepCacheSettings, guider: Any, sample: Any, sigmas: list[float], report: Report
) -> tuple[Any, int]:
    from comfy.model_patcher import create_model_options_clone
    from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

    patcher = guider.model_patcher
    file = ProfileFile(folders.profiles(), weights_identity(patcher), type(patcher.model).__name__)
    call = _Call(StepCacheRun(settings, sigmas, file, report))
    wrappers = {WrappersMP.PREDICT_NOISE: call.around_guidance, WrappersMP.CALC_COND_BATCH: call.around_conditionings}
    if settings.method == "magcache":
        wrappers[WrappersMP.APPLY_MODEL] = call.around_model
    options = guider.model_options
    guider.model_options = create_model_options_clone(options)
    for kind, wrapper in wrappers.items():
        add_wrapper_with_key(kind, KEY, wrapper, guider.model_options, is_model_options=True)
    try:
        output = sample()
        call.run.finish()
    finally:
        guider.model_options = options
        call.run.release()  # The host keeps a failed job's traceback, and with it this call.
    return output, call.run.computed_steps


def _objection(settings: StepCacheSettings, guider: Any, sampler: Any) -> str | None:
    options = guider.model_options.get("transformer_options", {})
    net = guider.model_patcher.model.diffusion_model
    if other := next((key for key in options if str(key).endswith(("easycache", "teacache", "magcache"))), None):
        return f"the model already has another step cache ({other}); remove one of the two nodes"
    if "context_handler" in guider.model_options:
        return "context windows call the model on a different part of the clip each time"
    if any(cond.get("hooks") for conds in guider.conds.values() for cond in conds):
        return "the conditioning carries hooks, which can change the model between steps"
    if settings.method == "adaptive" and not hasattr(sampler, "sampler_function"):
        return "this SAMPLER is not built like ComfyUI's own; choose another, or the method forecast"
    if settings.method == "magcache":
        compiled = any("compile" in str(key) for key in options.get("wrappers", {}).get("apply_model", {}))
        if compiled or any(hasattr(module, "_orig_mod") for module in net.modules()):
            return "it cannot see into a compiled model; the forecast method works with one"
        if block_stack.layout_of(net) is None:
            return f"it doesn't know the blocks of {type(net).__name__}; the forecast method works with any model"
    return None


class _Call:
    def __init__(self, run: StepCacheRun) -> None:
        self.run = run
        self._step: int | None = None
        """Of the conditionings under way, or None if they bypass the cache. The host's threads only read it."""
        self._visited: set[Hashable] = set()

    def _step_at(self, sigma: Tensor) -> int | None:
        level = sigma.flatten()[0].item()
        sigmas = self.run.sigmas
        step = min(range(len(sigmas) - 1), key=lambda step: abs(sigmas[step] - level))
        width = sigmas[step] - sigmas[step + 1]
        return step if abs(sigmas[step] - level) <= _NEAR * width else None

    def around_guidance(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        denoised = executor(x, sigma, *args, **kwargs)
        if (step := self._step_at(sigma)) is not None:
            self.run.observe(step, x, (x - denoised) / self.run.sigmas[step])
        return denoised

    def around_conditionings(
        self, executor: Any, model: Any, conds: list, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        compute = partial(executor, model, conds, x, sigma, *args, **kwargs)
        step = self._step_at(sigma)
        key = _active(conds, sigma)
        self._step = None
        if step is None:
            self.run.in_full(None, "calls that the sampler makes between the schedule's noise levels")
            return compute()
        if step in self._visited:
            self.run.in_full(step, "second calls at one noise level, as Heun and skip-layer guidance make")
            return compute()
        self._visited.add(step)
        self._step = step
        if not self.run.skips("forecast"):
            return compute()
        level = self.run.sigmas[step]
        velocities = self.run.velocities(step, key, x, lambda: [(x - denoised) / level for denoised in compute()])
        # The host gives zeros for a conditioning that is absent.
        return [x - level * v if active else x * 0 for v, active in zip(velocities, key, strict=True)]

    def around_model(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """With several GPUs this runs in a thread per device, each on its own copy of the network."""
        compute = partial(executor, *args, **kwargs)
        step = self._step
        if step is None or not self.run.watches_blocks:
            return compute()
        x = args[0]
        control = args[4]
        options = args[5]
        net = executor.class_obj.diffusion_model
        layout = block_stack.layout_of(net)
        if (
            layout is None
            or control is not None
            or any(any(options.get(k, {}).values()) for k in ("patches", "patches_replace"))
        ):
            self.run.in_full(step, "a ControlNet or another patch changes the tokens inside the model")
            return compute()
        keys = [(uuid, x.shape[1:]) for uuid in options["uuids"]]
        if (residual := self.run.recall(step, keys, x.device)) is not None:
            try:
                with block_stack.skipped(net, layout, residual):
                    return compute()
            except block_stack.MisfitError:
                self.run.in_full(step, "the number of tokens changed between steps")
        with block_stack.watched(net, layout, partial(self.run.remember, step, keys)):
            return compute()


def _active(conds: list, sigma: Tensor) -> tuple[tuple[Hashable, ...], ...]:
    """Per branch, the conditionings and ControlNets that are in force at this noise level."""
    level = sigma.flatten()[0].item()

    def controls(control: Any) -> tuple[bool, ...]:
        if control is None:
            return ()
        start, end = getattr(control, "timestep_range", None) or (level, level)
        return (bool(end <= level <= start), *controls(getattr(control, "previous_controlnet", None)))

    def in_force(cond: dict[str, Any]) -> bool:
        return bool(
            sigma.flatten()[0] <= cond.get("timestep_start", level)
            and sigma.flatten()[0] >= cond.get("timestep_end", level)
        )

    return tuple(
        tuple((cond["uuid"], controls(cond.get("control"))) for cond in branch or () if in_force(cond))
        for branch in conds
    )
