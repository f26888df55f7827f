"""MagCache: the step cache, for our models and the host's."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..core.accel.step_cache.published import tables
from ..core.settings.accel import CACHE_REPLACED, TABLE_OWN, StepCacheSettings
from .common import CATEGORY, KilnModel, advanced_inputs, setting_inputs, take_settings
from .host import folders
from .host.display import shown
from .models import is_host_model, require_family


class MagCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = io.MatchType.Template("model", [io.Model, KilnModel])
        return io.Schema(
            node_id="FramekilnMagCache",
            display_name="MagCache (Framekiln)",
            category=CATEGORY,
            description="Skips denoising steps. The first run on a model computes in full, to calibrate.",
            inputs=[
                io.MatchType.Input("model", either, tooltip="A stock MODEL or a Framekiln model."),
                *setting_inputs(StepCacheSettings, "method", "preset", "budget"),
                *advanced_inputs(StepCacheSettings, "threshold", "max_skip", "retention"),
                *advanced_inputs(StepCacheSettings, "table", options=[TABLE_OWN, *tables()]),
                *advanced_inputs(StepCacheSettings, "recalibrate"),
            ],
            outputs=[io.MatchType.Output(either, display_name="model")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, recalibrate: bool | None = False, **others: Any) -> str:
        """Otherwise the host answers the queue after a calibration from memory, and nothing is ever skipped."""
        return "" if recalibrate else folders.stamp(folders.profiles())

    @classmethod
    def execute(cls, model: Any, **inputs: Any) -> io.NodeOutput:
        settings = StepCacheSettings(**take_settings(inputs, StepCacheSettings))
        if is_host_model(model):
            from .host.step_cache import with_step_cache

            return io.NodeOutput(with_step_cache(model, settings, cls.hidden.unique_id))
        require_family(model, "this node on the MODEL itself")
        notes = [CACHE_REPLACED] if model.step_cache else []
        report = "\n".join([*notes, "The sampler's report says how many steps were skipped."])
        return io.NodeOutput(replace(model, step_cache=settings), ui=shown(report))
