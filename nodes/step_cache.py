"""MagCache: the step cache, for our models and the host's."""

from dataclasses import is_dataclass, replace
from typing import Any

from comfy_api.latest import io

from ..core.accel.step_cache.published import tables
from ..core.settings.accel import METHODS, PRESETS, TABLE_OWN, StepCacheSettings
from .common import CATEGORY, KilnModel, advanced, choice


class MagCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = io.MatchType.Template("model", [io.Model, KilnModel])
        own = "For magcache. -1 takes the preset's."
        return io.Schema(
            node_id="FramekilnMagCache",
            display_name="MagCache (Framekiln)",
            category=CATEGORY,
            description="Skips denoising steps. The first run on a model computes in full, to calibrate.",
            inputs=[
                io.MatchType.Input("model", either, tooltip="A stock MODEL or a Framekiln model."),
                io.Combo.Input(
                    "method",
                    list(METHODS),
                    tooltip="forecast extrapolates skipped steps; magcache is the published method.",
                ),
                io.Combo.Input("preset", list(PRESETS), default="balanced", tooltip="How much to skip."),
                io.Int.Input(
                    "budget", default=0, min=0, max=10_000, tooltip="The most steps to compute. 0 follows the preset."
                ),
                advanced(
                    io.Float, "threshold", -1.0, f"The error allowed to build up. {own}", min=-1, max=100, step=0.01
                ),
                advanced(io.Int, "max_skip", -1, f"The most skips in a row. {own}", min=-1, max=10_000),
                advanced(
                    io.Float,
                    "retention",
                    -1.0,
                    f"The share of early steps that always run. {own}",
                    min=-1,
                    max=1,
                    step=0.01,
                ),
                choice("table", [TABLE_OWN, *tables()], "For magcache: a published table needs no calibration run."),
                advanced(io.Boolean, "recalibrate", False, "Compute in full and replace this model's profile."),
            ],
            outputs=[io.MatchType.Output(either, display_name="model")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, budget: int = 0, **inputs: Any) -> io.NodeOutput:
        unset: dict[str, Any] = {
            name: None for name in ("threshold", "max_skip", "retention") if inputs.get(name, -1) < 0
        }
        settings = StepCacheSettings(budget=budget or None, **inputs | unset)
        if is_dataclass(model) and not isinstance(model, type):
            return io.NodeOutput(replace(model, step_cache=settings))
        from .host.step_cache import with_step_cache

        return io.NodeOutput(with_step_cache(model, settings, cls.hidden.unique_id))
