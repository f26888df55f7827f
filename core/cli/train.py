"""Train a LoRA, building the cache if need be. The same command again continues the run."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import closing

from ..requirements import TRAINING, require
from ..train.settings import SCHEDULES, TrainSettings
from . import cache as cache_command
from . import options
from .display import Bars, Outcome


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser)
    add = parser.add_argument_group("training").add_argument
    add("--run", type=options.path, required=True, metavar="DIR", help="the run's folder")
    add("--steps", type=int, required=True, metavar="N", help="optimizer steps in all")
    add("--rank", type=int, metavar="N", help="default: the model's")
    add("--alpha", type=float, help="default: the model's")
    add("--learning-rate", type=float, metavar="RATE", help="default: the model's")
    add("--seed", type=int, metavar="S")
    add("--schedule", choices=SCHEDULES)
    add("--warmup-steps", type=int, metavar="N")
    add("--accumulation", type=int, metavar="N", help="batches per step")
    add("--max-grad-norm", type=float, metavar="NORM", help="0 turns clipping off (default: 1)")
    add("--caption-dropout", type=float, metavar="RATE")
    add("--timestep-shift", type=float, metavar="SHIFT", help="default: the model's")
    add("--save-every", type=int, metavar="N", help="steps between checkpoints (default: 250)")
    add("--gradient-checkpointing", action=BooleanOptionalAction, help="default: on")
    add("--pin-memory", action="store_true", help="copy batches to a CUDA device without blocking")
    add("--cache-in-memory", action="store_true", help="keep cache entries in RAM once read")
    add("--store-tags", action="store_true", help="write tag counts into the LoRA's metadata")


def run(args: Namespace, progress: Bars) -> Outcome:
    settings = TrainSettings(**options.given(args, TrainSettings))
    model = options.runnable_model(args)
    require(*TRAINING)
    from ..families.precision import pick_device
    from ..pictures import save_png
    from ..report import Report
    from ..train.loop import train
    from ..train.plot import loss_plot
    from ..train.run import Run

    model.family.require_training()
    model.check(model.family.denoiser_roles)
    folder, report = Run(args.run), Report()
    with folder.locked():  # Only to learn before encoding anything that the folder will do.
        folder.recorded()
    cache = cache_command.build(args, model, progress)
    with closing(train(model, cache, settings, folder, pick_device(args.device), report, progress)) as events:
        for event in events:
            if "loss" in event:
                progress.annotate(f"loss {event['loss']:.4f}")
    save_png(folder.folder / "loss.png", loss_plot(folder.events()))
    fields = {"run": str(folder.folder), "lora": str(folder.lora), "steps": settings.steps, **report.as_json()}
    text = "\n".join([*report.lines(), f"{settings.steps} steps; the LoRA is {folder.lora}"])
    return Outcome(text, fields | {"cache": cache_command.as_json(cache)})
