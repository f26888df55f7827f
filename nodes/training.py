"""Train LoRA."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.limits import MAX_SEED
from ..core.requirements import TRAINING
from ..core.train.settings import SCHEDULES, TASKS, TrainSettings
from .common import CATEGORY, KilnCache, KilnModel, advanced, choice, model_input, report_output, unset_zeros
from .host import folders
from .host.display import printable, shown, to_tensor
from .host.job import device_job

_WRITTEN = ("checkpoints", "events.jsonl", "settings.json", "resume.state", ".lock")


class TrainLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnTrainLora",
            display_name="Train LoRA (Framekiln)",
            category=CATEGORY,
            description="Trains a LoRA into output/loras. Cancel saves, and queueing again continues.",
            is_output_node=True,
            inputs=[
                model_input(),
                KilnCache.Input("cache", tooltip="From Build Cache."),
                io.String.Input(
                    "run_name", default="my_lora", tooltip="A folder in output/loras. The same name continues the run."
                ),
                io.Int.Input(
                    "steps",
                    default=1000,
                    min=1,
                    max=10_000_000,
                    tooltip="Optimizer steps in all. Raise it to train on.",
                ),
                io.Int.Input("rank", default=0, min=0, max=1024, tooltip="0 is the model's default."),
                io.Float.Input(
                    "learning_rate",
                    default=0.0,
                    min=0,
                    max=10,
                    step=1e-6,
                    round=False,
                    tooltip="0 is the model's default.",
                ),
                io.Combo.Input(
                    "task",
                    list(TASKS),
                    optional=True,
                    tooltip="image-to-video conditions on each window's first frame.",
                ),
                advanced(
                    io.Float,
                    "alpha",
                    0.0,
                    "The update is scaled by alpha / rank. 0 is the model's default.",
                    min=0,
                    max=4096,
                ),
                advanced(
                    io.Int,
                    "seed",
                    0,
                    "For the LoRA's start, the data order and the noise.",
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=False,
                ),
                choice("schedule", SCHEDULES, "How the learning rate falls after the warm-up."),
                advanced(io.Int, "warmup_steps", 0, "Steps over which the learning rate rises.", min=0, max=10_000_000),
                advanced(io.Int, "accumulation", 1, "Batches per step.", min=1, max=4096),
                advanced(
                    io.Float, "max_grad_norm", 1.0, "Gradients are clipped to this. 0 turns it off.", min=0, max=1e6
                ),
                advanced(
                    io.Float,
                    "caption_dropout",
                    0.0,
                    "The chance of training on the empty caption.",
                    min=0,
                    max=1,
                    step=0.01,
                ),
                advanced(
                    io.Float,
                    "timestep_shift",
                    0.0,
                    "Above 1 favours noisy steps. 0 is the model's default.",
                    min=0,
                    max=100,
                ),
                advanced(io.Int, "save_every", 250, "Steps between checkpoints. 0 keeps none.", min=0, max=10_000_000),
                advanced(io.Boolean, "gradient_checkpointing", True, "Far less memory, for about a third more time."),
                advanced(io.Boolean, "pin_memory", False, "Copy batches to a CUDA device without blocking."),
                advanced(io.Boolean, "cache_in_memory", False, "Keep cache entries in RAM once read."),
                advanced(
                    io.Boolean, "store_tags", False, "Write tag counts into the LoRA, where anyone can read them."
                ),
            ],
            outputs=[
                KilnModel.Output(display_name="model", tooltip="With the LoRA applied."),
                io.Custom("LORA_MODEL").Output(display_name="lora", tooltip="For the stock Load LoRA Model node."),
                io.Image.Output(display_name="loss_plot"),
                report_output(),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, run_name: str | None = None, **others: Any) -> bool:
        """Deleting a run's folder trains it again."""
        try:
            return folders.named(folders.runs(), run_name or "", "run name").is_dir()
        except KilnError:
            return False

    @classmethod
    def execute(cls, model: Any, cache: Any, run_name: str, **inputs: Any) -> io.NodeOutput:
        settings = TrainSettings(**unset_zeros(inputs, "rank", "alpha", "learning_rate", "timestep_shift"))
        folder = folders.named(folders.runs(), run_name, "run name", _WRITTEN)
        with device_job(*TRAINING) as (device, bar):
            from ..core.cache.builder import build_cache
            from ..core.report import Report
            from ..core.train.loop import train
            from ..core.train.plot import loss_plot
            from ..core.train.run import run_for_data
            from ..core.weights.checkpoint import Checkpoint

            # Fills in whatever this task needs and the cache lacks. With a full cache it loads nothing.
            wanted = replace(cache.settings, start_frames=settings.task == "image-to-video", prune=False)
            cache = build_cache(
                model, cache.dataset, cache.store.folder, device, wanted, roots=folders.data_roots(), progress=bar
            )
            run, report = run_for_data(folder, cache.digest), Report()
            if run.folder != folder:
                folders.named(folders.runs(), run.folder.name, "run name", _WRITTEN)
                report.note(f"{folder.name} was trained on other data and is kept, so this run is {run.folder.name}.")
            with closing(train(model, cache, settings, run, device, report, bar)) as events:
                for _ in events:
                    pass
            file, plot = Checkpoint.open(run.lora), to_tensor([loss_plot(run.events())])
            tensors, trained = {key: file.read(key) for key in file.tensors}, model.with_lora(run.lora)
        text = "\n".join([f"{settings.steps} steps; the LoRA is {run.folder.name}/{run.lora.name}", *report.lines()])
        return io.NodeOutput(trained, tensors, plot, printable(text), ui=shown(text, plot, lora=[str(run.lora)]))
