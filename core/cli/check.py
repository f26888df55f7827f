"""Prove a built cache: pass or fail for its latents, its text and one batch. Exits with 1 if a stage fails."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ..requirements import require
from . import options, stock
from .display import Bars, CommandResult

if TYPE_CHECKING:
    from ..cache.encoders import Encoders


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser, builds=False)
    parser.add_argument("--skip", action="append", default=[], choices=("latents", "text", "batch"), help="a stage")


def run(args: Namespace, progress: Bars) -> CommandResult:
    library = stock.library_from(args)
    require("safetensors")
    from ..devices import pick_device

    with options.trainable_from(args, library, pick_device(args.device), progress) as model:
        return _check(args, model.encoders, progress)


def _check(args: Namespace, encoders: "Encoders", progress: Bars) -> CommandResult:
    from ..cache.check import STAGES, check_cache
    from ..cache.index import index
    from ..cache.store import Store
    from ..errors import KilnError
    from ..media.charts import save_png

    media = encoders.media
    folder, settings = options.cache_settings_from(args)
    if not folder.is_dir():
        raise KilnError(f"There is no cache in {folder}: run framekiln cache first.")
    cache = index(encoders, options.dataset_from(args, media, progress, folder / "probes"), Store(folder), settings)
    verdict = check_cache(encoders, cache, [stage for stage in STAGES if stage not in args.skip], progress)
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
