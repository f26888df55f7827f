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
    from ..errors import KilnError
    from ..media.charts import save_png

    if args.sheet:
        if any(args.sheet.resolve() == item.path.resolve() for item in dataset.items):
            raise KilnError(f"{args.sheet} is one of the dataset's pictures: give the sheet another name.")
        save_png(args.sheet, sheet.contact_sheet(dataset))
    exported = report.export(dataset, args.export) if args.export else None
    return CommandResult(report.describe(dataset), report.as_json(dataset, exported))
