"""Train a LoRA, building the cache if need be. The same command again, or --run alone, continues the run."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..requirements import TRAINING, require
from ..settings.declaring import declared
from ..settings.train import TrainSettings
from ..train.run.config import FILE
from . import cache as cache_command
from . import epochs, options
from .display import Bars, CommandResult
from .flags import add_flags, given, path

if TYPE_CHECKING:
    from ..pipeline.training import Trained
    from ..train.run.folder import Run
    from ..train.trainable import Trainable


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser)
    group = parser.add_argument_group("training")
    add = group.add_argument
    # torchrun takes --run for a shortened --run-path, unless a -- comes before the command.
    add("--run", "--run-dir", type=path, required=True, metavar="DIR", help="The run's folder.")
    add_flags(group, TrainSettings, "steps", help=declared(TrainSettings)["steps"].help)
    preview = "May be given several times, and may end in kohya's --w, --h, --f, --d, --s, --l and --n."
    preview += " An empty one clears a config's."
    add("--preview", dest="preview_prompts", action="append", metavar="PROMPT", help=preview)
    add_flags(group, TrainSettings, *(name for name in declared(TrainSettings) if name not in ("steps", "task")))
    epochs.add_arguments(group)
    parser.set_defaults(fork_number="")  # Such as the -2 of NAME_high_noise-2, when --run names that.


def run(args: Namespace, progress: Bars) -> CommandResult:
    prompts = tuple(filter(str.strip, args.preview_prompts or ()))
    settings = TrainSettings(**given(args, TrainSettings), preview_prompts=prompts)

    def save(run: "Run") -> None:
        if launch.ranks.is_main:
            args.flags.save(args, options.dataset_options(args), settings, run.folder)

    def show(run: "Run", event: dict[str, Any]) -> None:
        if event["event"] in ("change", "start"):
            save(run)
        if event["event"] == "change" and launch.ranks.is_main:
            print(event["message"])
        elif "loss" in event:
            progress.annotate(f"loss {event['loss']:.4f}")
        elif "reason" in event:
            print(f"The preview at step {event['step']} failed. {event['reason']}")

    with cache_command.launched(args, progress) as launch:
        require(*TRAINING)
        from ..pipeline.training import Uncached, train_lora

        read = cache(partial(cache_command.read_dataset, args, launch.model.encoders.media, launch))
        data = Uncached(read, *options.cache_settings_from(args))

        def train(model: "Trainable", settings: TrainSettings, suffix: str = "") -> "Trained":
            folder = Path(os.path.abspath(args.run) + suffix + args.fork_number) if suffix else args.run
            trained = train_lora(model, data, settings, folder, launch.progress, ranks=launch.ranks, on_event=show)
            save(trained.run)  # A run that was already finished has had no start.
            return trained

        settings = epochs.in_steps(replace(settings, task=args.task), args, read, launch.ranks.count)
        model: Any = launch.model
        runs = launch.library.train(model, settings, train) if launch.library else [train(model, settings)]
    if not launch.ranks.is_main:
        return CommandResult("", {})
    first, *second = map(_result, runs)
    text = "\n\n".join(each.text for each in (first, *second))
    return CommandResult(text, first.fields | ({"low_noise": second[0].fields} if second else {}))


def _result(trained: "Trained") -> CommandResult:
    from ..train.run.best import best_checkpoint
    from ..train.run.high_loss import high_losses

    run, report, steps = trained.run, trained.report, trained.settings.steps
    events = run.events()
    fields = {
        "run": str(run.folder),
        "lora": str(trained.lora),
        "best": str(best) if (best := trained.best) else None,
        "best_checkpoint": asdict(best_checkpoint(run, events)),
        "high_loss": [asdict(each) for each in high_losses(run, events)],
        "config": str(run.folder / FILE),
        "steps": steps,
        **report.as_json(),
        "cache": cache_command.as_json(trained.cache),
    }
    lines = [*trained.cache.notes, *report.lines(), f"{steps} steps; the LoRA is {trained.lora}"]
    return CommandResult("\n".join(lines), fields)
