"""MagCache: the step cache, for our models and the host's."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..core.accel.step_cache.published import tables
from ..core.errors import KilnError
from ..core.settings.accel import CACHE_REPLACED, TABLE_OWN, StepCacheSettings
from .common import CATEGORY, KilnModel, advanced_inputs, setting_inputs, take_settings
from .host import folders
from .host.display import shown
from .models import is_host_model, require_family

_COMPARE = (
    "For a stock MODEL: also sample in full and with fewer steps, and show the three pictures here, "
    "with their seconds and dB. It takes longer than the full run."
)


class MagCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = io.MatchType.Template("model", [io.Model, KilnModel])
        return io.Schema(
            node_id="FramekilnMagCache",
            display_name="MagCache (Framekiln)",
            category=CATEGORY,
            description="Skips denoising steps. The method adaptive does so from the first run on.",
            inputs=[
                io.MatchType.Input("model", either, tooltip="A stock MODEL or a Framekiln model."),
                *setting_inputs(StepCacheSettings, "method", "preset", "budget"),
                *advanced_inputs(StepCacheSettings, "threshold", "max_skip", "retention"),
                *advanced_inputs(StepCacheSettings, "table", options=[TABLE_OWN, *tables()]),
                *advanced_inputs(StepCacheSettings, "recalibrate"),
                io.Boolean.Input("compare", default=False, optional=True, tooltip=_COMPARE),
                io.Vae.Input("vae", optional=True, tooltip="For compare: it decodes the three samples."),
            ],
            outputs=[io.MatchType.Output(either, display_name="model")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, method: str | None = None, recalibrate: bool | None = False, **others: Any) -> str:
        """Otherwise the host answers the queue after a calibration from memory, and nothing is ever skipped."""
        return "" if recalibrate or method == "adaptive" else folders.stamp(folders.profiles())

    @classmethod
    def execute(cls, model: Any, compare: bool = False, vae: Any = None, **inputs: Any) -> io.NodeOutput:
        settings = StepCacheSettings(**take_settings(inputs, StepCacheSettings))
        if is_host_model(model):
            from .host.step_cache import with_step_cache

            if compare and vae is None:
                raise KilnError(
                    "MagCache cannot compare without pictures: connect the model's VAE, or turn compare off."
                )
            return io.NodeOutput(with_step_cache(model, settings, cls.hidden.unique_id, vae if compare else None))
        require_family(model, "this node on the MODEL itself")
        notes = [CACHE_REPLACED] if model.step_cache else []
        if compare:
            notes.append("compare: not used, it is for a stock MODEL; `framekiln calibrate` compares on this one")
        report = "\n".join([*notes, "The sampler's report says how many steps were skipped."])
        return io.NodeOutput(replace(model, step_cache=settings), ui=shown(report))
