"""Train a LoRA, building the cache if need be. The same command again continues the run."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import closing

from ..requirements import TRAINING, require
from ..settings.train import ADAPTERS, LOSS_WEIGHTINGS, OPTIMIZERS, SCHEDULES, TIMESTEP_SAMPLINGS, TrainSettings
from . import cache as cache_command
from . import options
from .display import Bars, CommandResult


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser)
    add = parser.add_argument_group("training").add_argument
    # torchrun takes --run for a shortened --run-path, unless a -- comes before the command.
    add("--run", "--run-dir", type=options.path, required=True, metavar="DIR", help="the run's folder")
    add("--steps", type=int, required=True, metavar="N", help="optimizer steps in all")
    add("--rank", type=int, metavar="N", help="default: the model's")
    add("--alpha", type=float, help="default: the model's")
    add("--learning-rate", type=float, metavar="RATE", help="default: the model's, adjusted to the optimizer")
    add("--seed", type=int, metavar="S")
    add("--schedule", choices=SCHEDULES)
    add("--warmup-steps", type=int, metavar="N")
    add("--accumulation", type=int, metavar="N", help="batches per step and rank")
    add("--max-grad-norm", type=float, metavar="NORM", help="0 turns clipping off (default: 1)")
    add("--caption-dropout", type=float, metavar="RATE")
    add("--timestep-shift", type=float, metavar="SHIFT", help="default: the model's")
    add("--save-every", type=int, metavar="N", help="steps between checkpoints (default: 250)")
    add("--gradient-checkpointing", action=BooleanOptionalAction, help="default: on")
    add("--pin-memory", action="store_true", help="copy batches to a CUDA device without blocking")
    add("--cache-in-memory", action="store_true", help="keep cache entries in RAM once read")
    add("--store-tags", action="store_true", help="write tag counts into the LoRA's metadata")
    add(
        "--store-metadata", action=BooleanOptionalAction, help="without it the LoRA names only its family (default: on)"
    )
    add("--optimizer", choices=OPTIMIZERS)
    add("--weight-decay", type=float, metavar="RATE", help="default: 0.01")

    add = parser.add_argument_group("adapter").add_argument
    add("--adapter", choices=ADAPTERS)
    add("--lokr-factor", type=int, metavar="N", help="the most rows of LoKr's left matrix; lower gives a larger file")
    add("--layers", metavar="WORDS", help='parts of the names of the layers to train, such as "attn, mlp"')
    add("--blocks", metavar="RANGES", help='the blocks to train, such as "0-3, 8"')
    add("--start-from", type=options.path, metavar="FILE", help="an existing adapter to go on from")

    add = parser.add_argument_group("timesteps").add_argument
    add("--timestep-sampling", choices=TIMESTEP_SAMPLINGS)
    add("--timestep-mean", type=float, metavar="MEAN", help="kohya's logit_mean")
    add("--timestep-scale", type=float, metavar="SCALE", help="kohya's sigmoid_scale, logit_std or mode_scale")
    add("--min-timestep", type=int, metavar="N", help="of 1000")
    add("--max-timestep", type=int, metavar="N", help="of 1000")
    add("--loss-weighting", choices=LOSS_WEIGHTINGS)

    add = parser.add_argument_group("watching").add_argument
    add("--keep-last", type=int, metavar="N", help="checkpoints to keep besides the best (default: all)")
    add("--validate-every", type=int, metavar="N", help="needs --validation-split (default: as --save-every)")
    add("--preview", dest="preview_prompts", action="append", metavar="PROMPT", help="may be given several times")
    add("--preview-every", type=int, metavar="N", help="default: as --save-every")
    add("--preview-negative", metavar="PROMPT")
    add("--preview-steps", type=int, metavar="N", help="default: the model's, and at most 20")
    add("--preview-cfg", type=float, metavar="CFG", help="default: the model's")
    for size in ("width", "height", "frames"):
        add(f"--preview-{size}", type=int, metavar="N", help="default: that of the commonest bucket")


def run(args: Namespace, progress: Bars) -> CommandResult:
    args.preview_prompts = tuple(args.preview_prompts or ())
    settings = TrainSettings(**options.given(args, TrainSettings))
    with cache_command.launched(args, progress) as job:
        model = options.runnable_model(args)
        require(*TRAINING)
        from ..media.charts import save_png
        from ..report import Report
        from ..train.loop import train
        from ..train.plan import plan_run
        from ..train.run.folder import Run, best_validation
        from ..train.run.plot import loss_plot

        # Only to learn before encoding anything that the settings and the folder will do.
        plan_run(model, settings, job.ranks.count)
        folder, report = Run(args.run), Report()
        if job.ranks.is_main:
            with folder.locked():
                folder.recorded()
        cache = cache_command.build(args, model, job)
        with closing(train(model, cache, settings, folder, job.device, report, job.progress, job.ranks)) as events:
            for event in events:
                if "loss" in event:
                    progress.annotate(f"loss {event['loss']:.4f}")
                elif "reason" in event:
                    print(f"The preview at step {event['step']} failed. {event['reason']}")
    if not job.ranks.is_main:
        return CommandResult("", {})
    save_png(folder.plot, loss_plot(folder.events()))
    files = {
        "run": str(folder.folder),
        "lora": str(folder.lora),
        "best": str(folder.best) if best_validation(folder.events()) else None,
    }
    text = "\n".join([*report.lines(), f"{settings.steps} steps; the LoRA is {folder.lora}"])
    return CommandResult(
        text, files | {"steps": settings.steps, **report.as_json(), "cache": cache_command.as_json(cache)}
    )
