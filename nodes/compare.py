"""Compare Checkpoints."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from comfy_api.latest import io, ui

from ..core.errors import KilnError
from ..core.report import printable
from ..core.settings.compare import CompareSettings, parse_strengths
from ..core.settings.preview_lines import prompt_lines
from ..core.settings.request import Request
from .common import (
    CATEGORY,
    advanced_inputs,
    model_input,
    report_output,
    setting_input,
    take_settings,
    take_vae_options,
    vae_inputs,
)
from .host import folders, written
from .host.display import from_tensor, shown, to_tensor
from .models import is_stock, training_job

if TYPE_CHECKING:
    from ..core.pipeline.compare.subject import Subject


class Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        run = "A folder in output/loras. Empty is the run whose LoRA the model has, as it does after Train LoRA."
        prompts = (
            "One per line, and a row each. A line may end in kohya's options, such as --d for a seed of its own. "
            "Empty is the run's preview prompts."
        )
        return io.Schema(
            node_id="FramekilnCompare",
            display_name="Compare Checkpoints (Framekiln)",
            category=CATEGORY,
            description="A labelled grid of a run's checkpoints beside the base model, all on the same seeds.",
            search_aliases=["xy plot", "lora grid"],
            is_output_node=True,
            inputs=[
                model_input(stock=True),
                io.String.Input("run_name", default="", tooltip=run),
                io.String.Input(
                    "prompts", default="", multiline=True, placeholder="Prompts, one per line", tooltip=prompts
                ),
                io.String.Input("strengths", default="1", tooltip="Of the LoRAs, and a row each, such as: 0.5, 1."),
                setting_input(CompareSettings, "checkpoints", optional=True),
                setting_input(CompareSettings, "seed", optional=True),
                io.Image.Input("image", optional=True, tooltip="The first frame of a clip, or the picture to edit."),
                *advanced_inputs(Request, "negative", "width", "height", "frames", "steps", "cfg", "solver", "shift"),
                *vae_inputs(),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[io.Image.Output(display_name="grid", tooltip="One picture, or a clip's frames."), report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, run_name: str | None = None, **others: Any) -> Any:
        """The host withholds a linked run name. NaN equals nothing, so the node then always runs."""
        if run_name is None:
            return float("nan")
        try:
            runs = folders.run_folders(run_name) if run_name.strip() else []
        except KilnError:
            return float("nan")
        loras = [file for run in runs for file in run.glob("**/*.safetensors")]
        return folders.stamp(*loras), written.fingerprint(cls.hidden.unique_id)

    @classmethod
    def execute(
        cls, model: Any, run_name: str, prompts: str, strengths: str, image: Any = None, **inputs: Any
    ) -> io.NodeOutput:
        chosen = take_settings(inputs, CompareSettings)
        settings = CompareSettings(prompt_lines(prompts), parse_strengths(strengths), **chosen)
        start = None if image is None else from_tensor(image)
        shared = Request("", **take_settings(inputs, Request), start_image=start, vae=take_vae_options(inputs))
        with training_job(model, shared.vae) as (trainable, bar):
            from ..core.files import unused_name
            from ..core.pipeline.compare.comparison import compare_checkpoints, runs_at

            subject = _subject(model, trainable)
            runs = runs_at(_folder(run_name, subject), subject.experts)
            for run in runs:
                run.require_no_links()
            comparison = compare_checkpoints(subject, runs, settings, shared, bar)
            comparison.save(file := unused_name(folders.grids(), runs[0].folder.name, comparison.suffix))
        written.remember(cls.hidden.unique_id, [file])
        report = comparison.report
        if image is not None and len(image) > 1:
            report.note(f"Only the first of the {len(image)} images was used.")
        text = printable(report.text(comparison.outcome(f"output/framekiln/{file.parent.name}/{file.name}")))
        grid, served = to_tensor(list(comparison.frames())), folders.served([file])
        pictures = {"images": served} if len(grid) == 1 else _animation(grid, subject.fps)
        return io.NodeOutput(grid, text, ui=shown(text, files=served, defaults=[report.defaults]) | pictures)


def _animation(frames: torch.Tensor, fps: int) -> dict[str, Any]:
    """A WebP, as the Vue nodes play an MP4 only on a node that has a VIDEO input."""
    saved = ui.ImageSaveHelper.save_animated_webp(frames, "framekiln", io.FolderType.temp, None, fps, False, 90, 0)
    return ui.SavedImages([saved], is_animated=True).as_dict()


def _subject(model: Any, trainable: Any) -> "Subject":
    if is_stock(model):
        from .host.stock.comparing import StockSubject

        return StockSubject(trainable.encoders)
    from ..core.pipeline.compare.subject import FamilySubject

    return FamilySubject(model, trainable.device, torch.floor)


def _folder(run_name: str, subject: "Subject") -> Path:
    from ..core.media.parameters import run_holding

    if run_name.strip():
        return folders.named(folders.runs(), run_name, "run name")
    for file, _ in reversed(subject.loras):
        if (run := run_holding(file)) and run.resolve().parent == folders.runs().resolve():
            return folders.runs() / run.name
    raise KilnError("Compare Checkpoints has no run: type its name in run_name, or connect the model from Train LoRA.")
