"""Prove a built cache: pass or fail for its latents, its text and one batch. Exits with 1 if a stage fails."""

from argparse import ArgumentParser, Namespace

from . import options
from .display import Bars, CommandResult


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser, builds=False)
    parser.add_argument("--skip", action="append", default=[], choices=("latents", "text", "batch"), help="a stage")


def run(args: Namespace, progress: Bars) -> CommandResult:
    model = options.runnable_model(args)
    model.family.require_training()
    from ..cache.check import STAGES, check_cache
    from ..cache.index import index
    from ..cache.store import Store
    from ..devices import pick_device
    from ..errors import KilnError
    from ..media.charts import save_png

    (folder, settings), device = options.cache_settings_from(args), pick_device(args.device)
    if not folder.is_dir():
        raise KilnError(f"There is no cache in {folder}: run framekiln cache first.")
    cache = index(
        model, options.dataset_from(args, model, progress, folder / "probes"), Store(folder), settings, device
    )
    verdict = check_cache(model, cache, device, [stage for stage in STAGES if stage not in args.skip], progress)
    save_png(sheet := folder / "check.png", verdict.sheet)
    fields = {
        "passed": verdict.passed,
        **{name: stage.status for name, stage in verdict.stages.items()},
        "problems": {name: stage.problems for name, stage in verdict.stages.items()},
        "sheet": str(sheet),
    }
    return CommandResult(
        f"{verdict.describe()}\nSources and their decoded latents: {sheet}", fields, int(not verdict.passed)
    )
