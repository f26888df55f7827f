"""Sampler and Decode Latent."""

from contextlib import AbstractContextManager
from typing import Any

from comfy_api.latest import io

from ..core.report import Report, printable
from ..core.requirements import MEDIA, MODELS
from ..core.settings.request import Request
from .common import (
    CATEGORY,
    advanced_inputs,
    model_input,
    report_output,
    setting_input,
    setting_inputs,
    take_settings,
    take_vae_options,
    vae_inputs,
)
from .host import folders
from .host.display import from_tensor, shown
from .host.job import device_job
from .host.live_preview import live_preview
from .models import require_family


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
                setting_input(Request, "negative", multiline=True),
                setting_input(Request, "seed", control_after_generate=True),
                *setting_inputs(Request, "width", "height", "frames", "steps", "cfg"),
                io.Image.Input("start_image", optional=True, tooltip="The first frame, for image-to-video."),
                *advanced_inputs(Request, "solver", "shift", "batch"),
                *vae_inputs(),
            ],
            outputs=[
                io.Image.Output(display_name="images", tooltip="Pictures, or each clip's frames in turn."),
                io.Latent.Output(display_name="latent", tooltip="For Decode Latent, or the stock VAE Decode."),
                report_output(),
            ],
        )

    @classmethod
    def execute(cls, model: Any, prompt: str, start_image: Any = None, **inputs: Any) -> io.NodeOutput:
        require_family(model, "KSampler")
        start = None if start_image is None else from_tensor(start_image)
        request = Request(prompt, **take_settings(inputs, Request), start_image=start, vae=take_vae_options(inputs))
        with device_job(*MEDIA, *MODELS) as (device, bar):
            from ..core.media.charts import to_image
            from ..core.sample.sampler import sample

            show = live_preview(model, bar)
            with keeping_latent(request.seed):
                result = sample(model, request, device, profiles=folders.profiles(), progress=bar, on_estimate=show)
            bar.preview(to_image(result.pixels[0, 0]))  # The page keeps the last preview on the node.
        if start_image is not None:
            note_unused_pictures(start_image, result.report)
        report = printable(result.describe())
        ui = shown(report, defaults=[result.report.defaults])
        return io.NodeOutput(result.pixels.flatten(0, 1), {"samples": result.latent}, report, ui=ui)


class DecodeLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnDecodeLatent",
            display_name="Decode Latent (Framekiln)",
            category=CATEGORY,
            description="Decodes a latent with the model's VAE, such as one that a sampler kept when decoding failed.",
            inputs=[
                model_input(),
                io.Latent.Input("latent", tooltip="From Sampler, or from the stock Load Latent."),
                *vae_inputs(),
            ],
            outputs=[
                io.Image.Output(display_name="images", tooltip="Pictures, or each clip's frames in turn."),
                report_output(),
            ],
        )

    @classmethod
    def execute(cls, model: Any, latent: Any, **inputs: Any) -> io.NodeOutput:
        require_family(model, "VAE Decode")
        options, report = take_vae_options(inputs), Report()
        with device_job(*MODELS) as (device, bar):
            from ..core.sample.decoding import decode_all, from_raw

            pixels = decode_all(model, from_raw(model, latent["samples"], "The latent"), options, device, report, bar)
        images = pixels.flatten(0, 1)
        count = "1 image" if len(images) == 1 else f"{len(images)} images"
        text = printable(report.text(f"{count} of {images.shape[2]}x{images.shape[1]}"))
        return io.NodeOutput(images, text, ui=shown(text))


def note_unused_pictures(start: Any, report: Report) -> None:
    if len(start) > 1:
        report.note(
            f"Only the first of the {len(start)} start pictures was used: "
            "for a clip from each, pass them through Rebatch Images with a batch size of 1."
        )


def keeping_latent(seed: int) -> AbstractContextManager[None]:
    from ..core.sample.keeping import keeping

    remedy = "press R to refresh, choose it in Load Latent, which lists the input folder, and connect Decode Latent"
    return keeping(f"framekiln-seed-{seed}", f"{remedy} (Framekiln)", *folders.kept_latents())
