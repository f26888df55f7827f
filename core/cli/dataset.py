"""Show what would be trained on. Loads no weights."""

from argparse import ArgumentParser, Namespace

from . import options
from .display import Bars, CommandResult
from .flags import path


def add_arguments(parser: ArgumentParser) -> None:
    options.add_dataset(parser)
    options.add_model(parser)
    parser.add_argument("--export", type=path, metavar="DIR", help="write each item as it is trained on")
    parser.add_argument("--sheet", type=path, metavar="PNG", help="write a contact sheet")


def run(args: Namespace, progress: Bars) -> CommandResult:
    model = options.model_from(args)
    model.family.require_training()
    dataset = options.dataset_from(args, model.media, progress)
    from ..data import report, sheet

    if args.sheet:
        sheet.save_sheet(dataset, args.sheet, progress)
    exported = report.export(dataset, args.export) if args.export else None
    return CommandResult(report.describe(dataset), report.as_json(dataset, exported))
