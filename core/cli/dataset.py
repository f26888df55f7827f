"""Show what would be trained on. Loads no weights, except with --comfyui."""

from argparse import ArgumentParser, Namespace

from ..settings.dataset import MediaSpec
from . import options, stock
from .display import Bars, CommandResult
from .flags import path


def add_arguments(parser: ArgumentParser) -> None:
    options.add_dataset(parser)
    options.add_model(parser)
    stock.add_arguments(parser)
    parser.add_argument("--export", type=path, metavar="DIR", help="write each item as it is trained on")
    parser.add_argument("--sheet", type=path, metavar="PNG", help="write a contact sheet")


def run(args: Namespace, progress: Bars) -> CommandResult:
    dataset = options.dataset_from(args, _media(args, progress), progress)
    from ..data import report, sheet

    if args.sheet:
        sheet.save_sheet(dataset, args.sheet, progress)
    exported = report.export(dataset, args.export) if args.export else None
    return CommandResult(report.describe(dataset), report.as_json(dataset, exported))


def _media(args: Namespace, progress: Bars) -> MediaSpec:
    if library := stock.library_from(args):
        from ..devices import pick_device

        with library.opened(pick_device(args.device), progress) as opened:
            return opened.encoders.media
    model = options.model_from(args)
    model.family.require_training()
    return model.media
