"""Accelerate and Save Quantized."""

from dataclasses import asdict, replace
from typing import Any

from comfy_api.latest import io

from ..core.report import printable
from ..core.requirements import MODELS
from ..core.settings.accel import SAVED_FORMATS, AccelSettings
from .common import CATEGORY, KilnModel, advanced_inputs, model_input, report_output, setting_inputs
from .host import folders, written
from .host.display import shown
from .host.job import job
from .models import require_family


class Accelerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnAccelerate",
            display_name="Accelerate (Framekiln)",
            category=CATEGORY,
            description="Speed and memory settings for caching, training and sampling. Their reports say what engaged.",
            inputs=[
                model_input(),
                *setting_inputs(AccelSettings, "tier", "quantize", "memory"),
                *advanced_inputs(AccelSettings, "attention", "quantize_text_encoder", "quantize_vae"),
                *advanced_inputs(AccelSettings, "offload_blocks", "offload_text_encoder", "cfg_parallel"),
            ],
            outputs=[KilnModel.Output(display_name="model")],
        )

    @classmethod
    def execute(cls, model: Any, **inputs: Any) -> io.NodeOutput:
        require_family(model, "the loader's weight_dtype and ComfyUI's own offloading")
        settings = AccelSettings(**inputs)
        return io.NodeOutput(replace(model, accel=settings), ui=shown(_describe(settings, model.accel)))


def _describe(settings: AccelSettings, earlier: AccelSettings) -> str:
    """What this node undoes of an earlier one, and what it sets."""
    usual = asdict(AccelSettings())
    own = asdict(settings)
    undone = [f"{name} {value}" for name, value in asdict(earlier).items() if value not in (usual[name], own[name])]
    chosen = [f"{name} {value}" for name, value in own.items() if value != usual[name]]
    outcome = f"Set: {', '.join(chosen)}." if chosen else "Every setting is at its default."
    if not undone:
        return outcome
    return f"This node replaces an earlier Accelerate node's {', '.join(undone)}: to keep that, set it here.\n{outcome}"


class SaveQuantized(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnSaveQuantized",
            display_name="Save Quantized (Framekiln)",
            category=CATEGORY,
            description="Writes the diffusion model at 8 bits, with its LoRAs merged, for the stock loader.",
            is_output_node=True,
            inputs=[
                model_input(),
                io.Combo.Input(
                    "format", list(SAVED_FORMATS), tooltip="int8 is the more exact; fp8 opens in older ComfyUI too."
                ),
                io.String.Input(
                    "name", default="", tooltip="In output/diffusion_models. Empty: the model's name and the format."
                ),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return written.fingerprint(cls.hidden.unique_id)

    @classmethod
    def execute(cls, model: Any, format: str, name: str) -> io.NodeOutput:
        require_family(model, "Model Save")
        stem = name.strip().removesuffix(".safetensors") or f"{model.name}-{format}"
        with job(*MODELS) as bar:
            from ..core.files import unused_name
            from ..core.model.export import describe_saved, save_quantized, saved_line

            file = folders.named(folders.saved_models(), f"{stem}.safetensors", "name")
            file = unused_name(file.parent, file.stem, ".safetensors") if file.exists() else file
            layers = save_quantized(model, file, format, bar)
        written.remember(cls.hidden.unique_id, [file])
        report = describe_saved(model).text(f"{file.name}: {saved_line(model, file, layers, format)}")
        return io.NodeOutput(printable(report), ui=shown(report, file=[str(file)], files=folders.served([file])))
