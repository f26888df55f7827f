"""Write the diffusion model at 8 bits, for ComfyUI's stock loader."""

from argparse import ArgumentParser, Namespace

from ..settings.accel import SAVED_FORMATS
from . import options
from .display import Bars, CommandResult
from .flags import path


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--format", choices=SAVED_FORMATS, default="int8")
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="a .safetensors file, or a folder")
    options.add_loras(parser, "to merge in")


def run(args: Namespace, progress: Bars) -> CommandResult:
    model = options.with_loras(args, options.runnable_model(args))
    from ..model.export import describe_saved, save_quantized, saved_line

    file = args.out if args.out.suffix == ".safetensors" else args.out / f"{model.name}-{args.format}.safetensors"
    layers = save_quantized(model, file, args.format, progress)
    size = file.stat().st_size
    report = describe_saved(model)
    fields = {"file": str(file), "format": args.format, "layers": layers, "bytes": size, **report.as_json()}
    return CommandResult(report.text(f"{file}: {saved_line(model, file, layers, args.format)}"), fields)
