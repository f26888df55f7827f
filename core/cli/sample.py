"""Make pictures (PNG) or clips (MP4)."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..settings.accel import METHODS, PRESETS, StepCacheSettings
from ..settings.request import SOLVER_NAMES, Request
from . import options
from .display import Bars, CommandResult
from .flags import given, path

if TYPE_CHECKING:
    from ..model.model import Model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="nothing in it is overwritten")
    add_request(parser)
    add = parser.add_argument_group("step cache").add_argument
    add("--step-cache", choices=("off", *METHODS), help="default: off, or forecast with --budget or --preset")
    add("--preset", choices=PRESETS, help="default: balanced")
    add("--budget", type=int, metavar="N", help="the most steps that may be computed")
    add("--threshold", type=float, help="MagCache's")
    add("--max-skip", type=int, metavar="N", help="MagCache's")
    add("--retention", type=float, metavar="SHARE", help="MagCache's")
    add("--table", metavar="NAME", help="a published MagCache table, in place of a profile")
    add("--recalibrate", action="store_true", default=None, help="compute in full and replace the profile")


def add_request(parser: ArgumentParser) -> None:
    options.add_model(parser)
    options.add_vae(parser)
    options.add_accelerators(parser)
    options.add_loras(parser, "to sample with")
    add = parser.add_argument_group("sampling (sizes, steps, CFG and shift default to the model's)").add_argument
    add("--negative", metavar="PROMPT")
    add("--seed", type=int, metavar="S")
    for name in ("width", "height", "frames", "steps", "batch"):
        add(f"--{name}", type=int, metavar="N")
    add("--cfg", type=float)
    add("--shift", type=float)
    add("--solver", choices=SOLVER_NAMES)
    add("--image", type=path, metavar="FILE", help="the first frame, for image-to-video")
    add("--profiles", type=path, metavar="DIR", help="step-cache profiles (default: in your user cache folder)")


def prepare(args: Namespace) -> tuple["Model", Request]:
    vae: dict[str, Any] = {"vae": options.vae_from(args)}  # In place of --vae, which names a file.
    request = Request(**given(args, Request) | vae)
    model = options.with_loras(args, options.runnable_model(args))
    from ..data.pixels import open_picture

    args.profiles = args.profiles or options.home() / "profiles"
    return model, replace(request, start_image=open_picture(args.image)) if args.image else request


def step_cache_from(args: Namespace) -> StepCacheSettings | None:
    chosen = given(args, StepCacheSettings)
    if args.step_cache == "off" or not (args.step_cache or chosen):
        return None
    implied = "magcache" if chosen.keys() & {"threshold", "max_skip", "retention", "table"} else "forecast"
    return StepCacheSettings(args.step_cache or implied, **chosen)


def run(args: Namespace, progress: Bars) -> CommandResult:
    step_cache = step_cache_from(args)
    model, request = prepare(args)
    from ..devices import pick_device
    from ..files import require_writable
    from ..sample.output import save_all
    from ..sample.sampler import sample

    require_writable(args.out)
    model = replace(model, step_cache=step_cache)
    result = sample(model, request, pick_device(args.device), profiles=args.profiles, progress=progress)
    files = [str(file) for file in save_all(result.pixels, args.out, f"seed-{request.seed}", model.defaults.fps)]
    fields = {"files": files, "steps": result.steps, "computed_steps": result.computed_steps, "seconds": result.seconds}
    return CommandResult("\n".join([result.describe(), *files]), fields | result.report.as_json())
