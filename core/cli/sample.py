"""Make pictures (PNG) or clips (MP4)."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from ..report import Report
from ..settings.request import Request
from . import options
from .decode import keeping_latent
from .display import Bars, CommandResult
from .flags import add_flags, given, path

if TYPE_CHECKING:
    from ..model.model import Model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompt", action="append", required=True, help="may be repeated; each gets the same seed")
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="nothing in it is overwritten")
    add_request(parser)
    group = parser.add_argument_group("step cache")
    options.add_step_cache(group, "preset", "budget", "threshold", "max_skip", "retention", "table", "recalibrate")


def add_request(parser: ArgumentParser) -> None:
    options.add_model(parser)
    options.add_vae(parser)
    options.add_accelerators(parser)
    options.add_loras(parser, "to sample with")
    group = parser.add_argument_group("sampling")
    add_flags(group, Request)
    group.add_argument("--image", type=path, metavar="FILE", help="The first frame, for image-to-video.")
    options.add_profiles(group)


def prepare(args: Namespace, prompt: str) -> tuple["Model", Request]:
    request = Request(prompt, **given(args, Request), vae=options.vae_from(args))
    model = options.with_loras(args, options.runnable_model(args))
    from ..data.pixels import open_picture

    args.profiles = options.profiles_from(args)
    return model, replace(request, start_image=open_picture(args.image)) if args.image else request


def run(args: Namespace, progress: Bars) -> CommandResult:
    step_cache = options.step_cache_from(args)
    model, first = prepare(args, args.prompt[0])
    requests = [replace(first, prompt=prompt) for prompt in args.prompt]
    from ..devices import pick_device
    from ..files import require_writable
    from ..sample.keeping import holding
    from ..sample.output import save_all
    from ..sample.sampler import sample

    require_writable(args.out)
    model = replace(model, step_cache=step_cache)
    report, lines, files = Report(), [], []
    totals = {"steps": 0, "computed_steps": 0, "seconds": 0.0}
    for request in requests:
        with keeping_latent(f"seed-{request.seed}", args.out):
            result = sample(model, request, pick_device(args.device), profiles=args.profiles, progress=progress)
            with holding(result.latent):
                saved = list(map(str, save_all(result.pixels, args.out, model, request)))
        lines += [result.describe(), *saved]
        files += saved
        totals = {name: total + getattr(result, name) for name, total in totals.items()}
        report.add(result.report)
    return CommandResult("\n".join(lines), {"files": files, **totals, **report.as_json()})
