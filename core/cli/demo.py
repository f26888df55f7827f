"""Teach a tiny model something new, and picture the result."""

from argparse import ArgumentParser, Namespace

from ..requirements import TRAINING, require
from .display import Bars, CommandResult
from .flags import path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=path, required=True, metavar="DIR")
    parser.add_argument("--video", action="store_true", help="teach tiny-hunyuan15 a motion, not tiny-anima a shape")
    parser.add_argument("--device", default="auto")


def run(args: Namespace, progress: Bars) -> CommandResult:
    require(*TRAINING)
    from ..demo.lessons import NEW_MOTION, NEW_SHAPE
    from ..demo.run import run_demo
    from ..devices import pick_device

    report = run_demo(NEW_MOTION if args.video else NEW_SHAPE, args.out, pick_device(args.device), progress)
    text = (
        f"'{report['concept']}' appears in {report['concept_before']:.0%} of {report['seeds']} samples before training "
        f"and {report['concept_after']:.0%} after. It took {report['seconds']:.0f} s; see {report['picture']}"
    )
    return CommandResult(text, report)
