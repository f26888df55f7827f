"""Train LoRA."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.limits import MAX_SEED
from ..core.report import printable
from ..core.requirements import TRAINING
from ..core.settings.request import MAX_SIDE, SIZE_STEP
from ..core.settings.train import (
    ADAPTERS,
    LOSS_WEIGHTINGS,
    MAX_STEPS,
    OPTIMIZERS,
    SCHEDULES,
    TASKS,
    TIMESTEP_SAMPLINGS,
    TrainSettings,
)
from .common import CATEGORY, NONE, KilnCache, KilnModel, advanced, choice, model_input, report_output, unset_zeros
from .host import folders, live
from .host.display import shown, to_tensor
from .host.job import device_job

if TYPE_CHECKING:
    from ..core.report import Report
    from ..core.train.run.folder import Run

live.add_route()

_OWN = "0 is the model's default."
_BUCKET = "0 is that of the commonest bucket."
_ZERO_IS_UNSET = (
    *("rank", "alpha", "learning_rate", "timestep_shift", "timestep_scale"),
    *("preview_steps", "preview_cfg", "preview_width", "preview_height", "preview_frames"),
)


def _setting(kind: Any, name: str, tooltip: str, **limits: Any) -> Any:
    """An advanced input with the default that the setting of this name has."""
    default = getattr(TrainSettings, name)
    return advanced(kind, name, 0 if default is None else default, tooltip, **limits)


def _count(name: str, tooltip: str, most: int = MAX_STEPS, **more: Any) -> Any:
    return _setting(io.Int, name, tooltip, **{"min": 0, "max": most} | more)


def _number(name: str, tooltip: str, most: float, least: float = 0) -> Any:
    return _setting(io.Float, name, tooltip, min=least, max=most, step=0.01, round=False)


def _advanced_inputs() -> list[Any]:
    return [
        _number("alpha", f"The update is scaled by alpha / rank. {_OWN}", 4096),
        _count("seed", "For the start, the data order, noise and previews.", MAX_SEED, control_after_generate=False),
        choice("schedule", SCHEDULES, "How the learning rate falls after the warm-up."),
        _count("warmup_steps", "Steps over which the learning rate rises."),
        _count("accumulation", "Batches per step.", 4096, min=1),
        _number("max_grad_norm", "Gradients are clipped to this. 0 turns it off.", 1e6),
        _number("caption_dropout", "The chance of training on the empty caption.", 1),
        _number("timestep_shift", f"Above 1 favours noisy steps. {_OWN}", 100),
        _count("save_every", "Steps between checkpoints. 0 keeps none."),
        _setting(io.Boolean, "gradient_checkpointing", "Far less memory, for about a third more time."),
        _setting(io.Boolean, "pin_memory", "Copy batches to a CUDA device without blocking."),
        _setting(io.Boolean, "cache_in_memory", "Keep cache entries in RAM once read."),
        _setting(io.Boolean, "store_tags", "Write tag counts into the LoRA, where anyone can read them."),
        _setting(io.Boolean, "store_metadata", "Without it the LoRA says only which family it is for."),
        choice("optimizer", OPTIMIZERS, "prodigy finds its own rate. schedulefree needs no schedule."),
        _number("weight_decay", "Pulls the adapter towards zero.", 10),
        choice("adapter", ADAPTERS, "All three open in the stock loader. lokr makes the smallest files."),
        _count("lokr_factor", "The most rows of LoKr's left matrix. Lower gives a larger file; 0 the smallest.", 1024),
        _setting(io.String, "layers", "Parts of the names of the layers to train, such as: attn, mlp. Empty is all."),
        _setting(io.String, "blocks", "The blocks to train, such as: 0-3, 8. Empty is all."),
        choice("start_from", [NONE, *folders.model_files("loras")], "An existing adapter to go on from."),
        choice("timestep_sampling", TIMESTEP_SAMPLINGS, "How noise levels are drawn, by kohya's names."),
        _number("timestep_mean", "kohya's logit_mean.", 20, -20),
        _number("timestep_scale", "kohya's sigmoid_scale, logit_std or mode_scale. 0 is the usual one.", 20),
        _count("min_timestep", "The least noise to train on, of 1000.", 1000),
        _count("max_timestep", "The most noise to train on, of 1000.", 1000, min=1),
        choice("loss_weighting", LOSS_WEIGHTINGS, "Weights the loss by noise level, by kohya's names."),
        _count("keep_last", "Checkpoints to keep besides the best. 0 keeps all."),
        _count("validate_every", "Steps between validations, given a validation split. 0 follows save_every."),
        _count("preview_every", "Steps between previews. 0 follows save_every."),
        _setting(io.String, "preview_negative", "The negative prompt of every preview."),
        _count("preview_steps", "0 is the model's default, and at most 20.", 1000),
        _number("preview_cfg", _OWN, 100),
        _count("preview_width", _BUCKET, MAX_SIDE, step=SIZE_STEP),
        _count("preview_height", _BUCKET, MAX_SIDE, step=SIZE_STEP),
        _count("preview_frames", f"4n+1. {_BUCKET}", 4097),
    ]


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
                    "steps", default=1000, min=1, max=MAX_STEPS, tooltip="Steps in all. Raise it to train on."
                ),
                io.Int.Input("rank", default=0, min=0, max=1024, tooltip=_OWN),
                io.Float.Input("learning_rate", default=0.0, min=0, max=10, step=1e-6, round=False, tooltip=_OWN),
                io.Combo.Input(
                    "task",
                    list(TASKS),
                    optional=True,
                    tooltip="image-to-video conditions on each window's first frame.",
                ),
                io.String.Input(
                    "preview_prompts",
                    default="",
                    multiline=True,
                    optional=True,
                    placeholder="Preview prompts, one per line",
                    tooltip="One per line. Each is sampled at the start and at every checkpoint.",
                ),
                *_advanced_inputs(),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[
                KilnModel.Output(display_name="model", tooltip="With the LoRA applied."),
                io.Custom("LORA_MODEL").Output(display_name="lora", tooltip="For the stock Load LoRA Model node."),
                io.Image.Output(display_name="previews", tooltip="The last step's pictures, or its clips' frames."),
                io.Image.Output(display_name="loss_plot", tooltip="Training and validation loss by step."),
                report_output(),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, run_name: str | None = None, start_from: str | None = None, **others: Any) -> Any:
        """The node runs again if its LoRA was deleted or trained on elsewhere. NaN equals nothing."""
        try:
            lora = folders.named(folders.runs(), run_name or "", "run name") / "lora.safetensors"
            return folders.stamp(lora, _start_file(start_from)) if lora.is_file() else float("nan")
        except KilnError:
            return float("nan")

    @classmethod
    def execute(
        cls, model: Any, cache: Any, run_name: str, preview_prompts: str = "", start_from: str = NONE, **inputs: Any
    ) -> io.NodeOutput:
        prompts = tuple(filter(None, map(str.strip, preview_prompts.splitlines())))
        settings = TrainSettings(
            **unset_zeros(inputs, *_ZERO_IS_UNSET), preview_prompts=prompts, start_from=_start_file(start_from)
        )
        with device_job(*TRAINING) as (device, bar):
            from ..core.cache.builder import build_cache
            from ..core.report import Report
            from ..core.train.loop import train
            from ..core.train.plan import plan_run
            from ..core.train.run.folder import WRITTEN_THROUGH, run_for_data

            folder, report = folders.named(folders.runs(), run_name, "run name", WRITTEN_THROUGH), Report()
            plan_run(model, settings)  # Refuses what it must before anything is encoded.
            # Fills in whatever this task needs and the cache lacks. With a full cache it loads nothing.
            wanted = replace(cache.settings, start_frames=settings.task == "image-to-video", prune=False)
            cache = build_cache(
                model, cache.dataset, cache.store.folder, device, wanted, roots=folders.data_roots(), progress=bar
            )
            run = run_for_data(folder, cache.digest)
            if run.folder != folder:
                folders.named(folders.runs(), run.folder.name, "run name", WRITTEN_THROUGH)
                report.note(f"{folder.name} was trained on other data and is kept, so this run is {run.folder.name}.")
            with closing(train(model, cache, settings, run, device, report, bar)) as events:
                for event in events:
                    live.announce(run_name.strip(), run.folder.name, event, cls.hidden.unique_id)
            return _outputs(model, run, settings, report)


def _start_file(name: str | None) -> Path | None:
    return None if name in (None, NONE) else folders.model_file("loras", str(name))


def _outputs(model: Any, run: "Run", settings: TrainSettings, report: "Report") -> io.NodeOutput:
    from ..core.media.charts import save_png
    from ..core.train.previews import latest_previews, preview_frames
    from ..core.train.run.folder import best_validation
    from ..core.train.run.plot import loss_plot, notice
    from ..core.weights.checkpoint import Checkpoint

    events, file = run.events(), Checkpoint.open(run.lora)
    previews, plot = latest_previews(run, events), loss_plot(events)
    save_png(run.plot, plot)
    pictures = preview_frames(previews) or [notice("No previews: give Train LoRA a preview prompt.")]
    summary = f"{settings.steps} steps; the LoRA is {run.folder.name}/{run.lora.name}"
    text = printable("\n".join([summary, *report.lines()]))
    files = {
        "run": [run.folder],
        "lora": [run.lora],
        "best": [run.best] if best_validation(events) else [],
        "checkpoints": map(run.checkpoint, run.checkpoints()),
        "previews": previews,
        "loss_plot": [run.plot],
    }
    return io.NodeOutput(
        model.with_lora(run.lora),
        {key: file.read(key) for key in file.tensors},
        to_tensor(pictures),
        to_tensor([plot]),
        text,
        ui=shown(text, None, **{name: [printable(str(path)) for path in paths] for name, paths in files.items()}),
    )
