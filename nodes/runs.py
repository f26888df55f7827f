"""What the two training nodes share: their inputs, running the pipeline, and their outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.report import printable, with_details
from ..core.settings.preview_lines import prompt_lines
from ..core.settings.train import TrainSettings
from . import changes
from .common import NONE, advanced_inputs, choice, take_settings
from .host import folders, live
from .host.display import shown, to_tensor
from .host.job import Bar
from .host.routes import add_routes

if TYPE_CHECKING:
    from ..core.cache.index import Cache
    from ..core.pipeline.training import Trained, Uncached
    from ..core.train.trainable import Trainable

add_routes()


def run_name_input() -> Any:
    return io.String.Input(
        "run_name", default="my_lora", tooltip="A folder in output/loras. The same name continues the run."
    )


def preview_prompts_input() -> Any:
    return io.String.Input(
        "preview_prompts",
        default="",
        multiline=True,
        optional=True,
        placeholder="Preview prompts, one per line",
        tooltip="One per line, sampled at the start and at every checkpoint. A line may end in kohya's options: "
        "--w width, --h height, --f frames, --d seed, --s steps, --l CFG, --n negative prompt.",
    )


def advanced_training_inputs() -> list[Any]:
    """In the order that saved workflows hold them."""
    return [
        *advanced_inputs(TrainSettings, "alpha", "seed", "schedule", "warmup_steps", "accumulation", "max_grad_norm"),
        *advanced_inputs(TrainSettings, "caption_dropout", "timestep_shift", "save_every", "gradient_checkpointing"),
        *advanced_inputs(TrainSettings, "pin_memory", "cache_in_memory", "store_tags", "store_metadata", "optimizer"),
        *advanced_inputs(TrainSettings, "weight_decay", "adapter", "lokr_factor", "layers", "blocks"),
        choice("start_from", [NONE, *folders.model_files("loras")], "An existing adapter to go on from."),
        *advanced_inputs(TrainSettings, "timestep_sampling", "timestep_mean", "timestep_scale", "min_timestep"),
        *advanced_inputs(TrainSettings, "max_timestep", "loss_weighting", "keep_last", "validate_every"),
        *advanced_inputs(TrainSettings, "preview_every", "preview_negative", "preview_steps", "preview_cfg"),
        *advanced_inputs(TrainSettings, "preview_width", "preview_height", "preview_frames"),
        *advanced_inputs(TrainSettings, "cut_below", "cut_above", "epochs", "schedule_cycles", "optimizer_args"),
        *advanced_inputs(TrainSettings, "ema_decay", "preservation_weight"),
    ]


def speed_inputs() -> list[Any]:
    """After all that the first release's workflows hold."""
    return advanced_inputs(TrainSettings, "compile_blocks", "int8_products")


def lora_and_preview_outputs() -> list[Any]:
    return [
        io.Custom("LORA_MODEL").Output(display_name="lora", tooltip="For the stock Load LoRA Model node."),
        io.Image.Output(display_name="previews", tooltip="The last step's pictures, or its clips' frames."),
    ]


def take_train_settings(inputs: dict[str, Any]) -> TrainSettings:
    prompts = prompt_lines(inputs.pop("preview_prompts", ""))
    start = lora_file(inputs.pop("start_from", NONE))
    fork = changes.checkpoint_file(inputs.pop("fork_from", NONE))
    inputs.setdefault("on_change", changes.ON_CHANGE)
    return TrainSettings(
        **take_settings(inputs, TrainSettings), preview_prompts=prompts, start_from=start, fork_from=fork
    )


def lora_file(name: str | None) -> Path | None:
    return None if name in (None, NONE) else folders.model_file("loras", str(name))


_seen: dict[Path, tuple[str, int]] = {}
"""By run name: the stamp of its LoRAs when we last looked, and how often something else has changed them."""


def _stamp(name: str) -> str:
    """Of `name` and of every `name-2` or expert's run that it may have led to."""
    from ..core.train.run.series import series

    runs = [run for folder in folders.run_folders(name) for run in series(folder)]
    return folders.stamp(*(file for run in runs for file in (run.lora, run.best)))


def run_fingerprint(run_name: str | None, start_from: str | None) -> Any:
    """Changes when a LoRA of the run is deleted or trained on elsewhere, but not when the node itself writes it.

    The host withholds a linked input here. NaN equals nothing, so the node then always runs.
    """
    try:
        folder = folders.named(folders.runs(), run_name or "", "run name")
        start = folders.stamp(lora_file(start_from))
    except KilnError:
        return float("nan")
    stamp = _stamp(run_name or "")
    before, count = _seen.get(folder, (stamp, 0))
    _seen[folder] = stamp, count + (stamp != before)
    return _seen[folder][1], start


def train_runs(
    model: Any, data: "Uncached | Cache", settings: TrainSettings, run_name: str, node: str | None, bar: Bar
) -> "list[Trained]":
    """One, or one for each expert."""
    from ..core.cache.index import Cache
    from ..core.pipeline.training import train_lora
    from ..core.train.notes import describe_defaults
    from ..core.train.run.folder import WRITTEN_THROUGH
    from .host.run_config import NodeConfig

    config = NodeConfig(model, data, settings, node)

    def train(model: "Trainable", settings: TrainSettings, suffix: str = "") -> "Trained":
        folder = folders.named(folders.runs(), run_name.strip() + suffix, "run name", WRITTEN_THROUGH)
        with live.announcing(run_name.strip(), settings, node, bar) as page:

            def on_event(run: Any, event: dict[str, Any]) -> None:
                if event["event"] in ("change", "start"):
                    config.write(run.folder)
                page.event(run, event)

            trained = train_lora(
                model,
                data,
                settings,
                folder,
                page.progress,
                in_series=True,
                steering=live.steering,
                on_event=on_event,
            )
            page.found(trained.run)  # One that had already finished sends no event.
        describe_defaults(model, trained.cache, settings, trained.settings, trained.report)
        return trained

    folder = folders.named(folders.runs(), run_name, "run name")
    if hasattr(model, "stock"):
        from .host.stock.experts import train_stock

        runs = train_stock(model, settings, train, files=not isinstance(data, Cache))
    else:
        runs = [train(model, settings)]
    for each in runs:  # One that was already finished has had no start.
        config.write(each.run.folder, each.report)
    _seen[folder] = _stamp(run_name), _seen.get(folder, ("", 0))[1]
    return runs


class Outputs(NamedTuple):
    loras: Sequence[dict[str, Any]]
    previews: Any
    loss_plot: Any
    report: str
    ui: dict[str, Any]


def outputs_of(runs: "list[Trained]", faults: Sequence[str] = (), details: Sequence[str] = ()) -> Outputs:
    """The previews are the last run's, as they show both experts' LoRAs. The lines go around the runs' reports."""
    from ..core.train.previews import latest_previews, preview_frames
    from ..core.train.run.plot import loss_plot, notice
    from ..core.weights.checkpoint import read_tensors

    last = runs[-1]
    previews = latest_previews(last.run, last.run.events())
    advice = "see the report" if last.settings.preview_prompts else "give the node a preview prompt"
    pictures = preview_frames(previews) or [notice(f"No previews: {advice}.")]
    summary, how = [*faults], []
    for each in runs:
        outcome = f"{each.settings.steps} steps; the LoRA is {each.run.folder.name}/{each.run.relative(each.lora)}"
        summary += each.report.summary(outcome)
        how += [*([f"{each.run.folder.name}:"] if len(runs) > 1 else []), *each.report.details()]
    text = printable(with_details(summary, [*how, *details]))
    files = {
        "run": [each.run.folder for each in runs],
        "lora": [each.lora for each in runs],
        "best": [best for each in runs if (best := each.best)],
        "checkpoints": [each.run.checkpoint(step) for each in runs for step in each.run.checkpoints()],
        "previews": previews,
        "loss_plot": [each.run.plot for each in runs],
    }
    paths = {name: [printable(str(path)) for path in paths] for name, paths in files.items()}
    served = folders.served(path for name, paths in files.items() if name != "run" for path in paths)
    ui = shown(text, None, files=served, defaults=[last.report.defaults], **paths)
    loras = [read_tensors(file) for file in files["lora"]]
    return Outputs(loras, to_tensor(pictures), to_tensor([loss_plot(each.run.events()) for each in runs]), text, ui)
