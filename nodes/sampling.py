"""Sampler."""

from typing import Any

from comfy_api.latest import io

from ..core.limits import MAX_SEED
from ..core.report import printable
from ..core.requirements import MEDIA, MODELS
from ..core.settings.request import MAX_SIDE, SIZE_STEP, SOLVER_NAMES, Request
from .common import CATEGORY, advanced, choice, model_input, report_output, take_vae_options, unset_zeros, vae_inputs
from .host import folders
from .host.display import from_tensor, shown
from .host.job import device_job

_OWN = "0 is the model's own."


class Sampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnSampler",
            display_name="Sampler (Framekiln)",
            category=CATEGORY,
            description="Makes pictures or clips from a prompt, and from a start image if the model takes one.",
            inputs=[
                model_input(),
                io.String.Input(
                    "prompt", multiline=True, tooltip="For Anima, (words:1.2) weighs them, as in the stock nodes."
                ),
                io.String.Input("negative", multiline=True, tooltip="Not used at CFG 1."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=True,
                    tooltip="Gives the noise that it gives KSampler.",
                ),
                io.Int.Input("width", default=0, min=0, max=MAX_SIDE, step=SIZE_STEP, tooltip=_OWN),
                io.Int.Input("height", default=0, min=0, max=MAX_SIDE, step=SIZE_STEP, tooltip=_OWN),
                io.Int.Input("frames", default=0, min=0, max=4097, tooltip=f"4n+1. {_OWN}"),
                io.Int.Input("steps", default=0, min=0, max=1000, tooltip=_OWN),
                io.Float.Input(
                    "cfg", default=0.0, min=0, max=100, step=0.1, tooltip=f"1 for a CFG-distilled model. {_OWN}"
                ),
                io.Image.Input("start_image", optional=True, tooltip="The first frame, for image-to-video."),
                choice("solver", SOLVER_NAMES, "dpmpp_2m is second order, at the same cost per step."),
                advanced(io.Float, "shift", 0.0, f"Spends more steps at high noise. {_OWN}", min=0, max=100, step=0.1),
                advanced(io.Int, "batch", 1, "Samples at once.", min=1, max=4096),
                *vae_inputs(),
            ],
            outputs=[
                io.Image.Output(display_name="images", tooltip="Pictures, or each clip's frames in turn."),
                io.Latent.Output(display_name="latent", tooltip="For the stock VAE Decode."),
                report_output(),
            ],
        )

    @classmethod
    def execute(cls, model: Any, start_image: Any = None, **inputs: Any) -> io.NodeOutput:
        vae, start = take_vae_options(inputs), None if start_image is None else from_tensor(start_image)
        inputs = unset_zeros(inputs, "width", "height", "frames", "steps", "cfg", "shift")
        request = Request(**inputs, start_image=start, vae=vae)
        with device_job(*MEDIA, *MODELS) as (device, bar):
            from ..core.sample.sampler import sample

            result = sample(model, request, device, profiles=folders.profiles(), progress=bar)
        report = printable(result.describe())
        return io.NodeOutput(result.pixels.flatten(0, 1), {"samples": result.latent}, report, ui=shown(report))
