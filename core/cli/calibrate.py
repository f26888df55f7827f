"""Save a step-cache profile for a model, and measure each preset against simply taking fewer steps."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from ..errors import KilnError
from ..files import require_writable, unused_name
from . import sample
from .display import Bars, CommandResult
from .flags import Once, path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompt", action=Once, default="a red circle", help="one like those you will use")
    parser.add_argument("--out", type=path, metavar="DIR", help="for the picture (default: beside the profile)")
    parser.add_argument("--no-compare", action="store_true", help="save the profile only: one run, not about ten")
    sample.add_request(parser)


def run(args: Namespace, progress: Bars) -> CommandResult:
    model, request = sample.prepare(args, args.prompt)
    from ..devices import pick_device
    from ..media.charts import save_png
    from ..sample.compare import calibrate, compare
    from ..sample.sampler import profile_file

    device, out, file = pick_device(args.device), args.out or args.profiles, profile_file(model, args.profiles)
    require_writable(args.profiles)
    require_writable(out)
    result = calibrate(model, request, device, args.profiles, progress)
    if not file.read():
        raise KilnError(f"No profile was saved for {model.name}: {result.report.not_engaged['forecast']}.")
    text, fields = f"The profile is {file.path}", {"profile": str(file.path), "steps": result.steps}
    if args.no_compare:
        return CommandResult(text, fields)
    comparison = compare(model, replace(request, seed=request.seed ^ 1), device, args.profiles, progress)
    save_png(picture := unused_name(out, "comparison", ".png"), comparison.picture)
    fields |= {"picture": str(picture), "presets": [asdict(trial) for trial in comparison.trials]}
    return CommandResult(f"{comparison.describe()}\n{text}\nThe comparison is {picture}", fields)
