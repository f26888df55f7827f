"""Walk through a picture along a camera path, with SANA-WM."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..paths import clean_path
from ..requirements import MEDIA, MODELS, require
from ..settings import sana_wm as world
from ..settings.accel import METHODS, PRESETS, AccelSettings
from ..settings.model import PRECISIONS, TINY_MODELS
from ..world.request import WorldRequest
from . import options
from .display import Bars, CommandResult
from .flags import given, path
from .sample import step_cache_from

if TYPE_CHECKING:
    from ..families.sana_wm.camera.path import CameraPath
    from ..model.model import Model

_PARTS = {
    "text_encoder": "Gemma-2 2B, which the streaming release lacks",
    "vae": "the LTX-2 VAE, causal for streaming",
    "refiner": "the refiner's transformer",
    "refiner_connectors": "its text connectors",
    "refiner_text_encoder": "its Gemma-3 12B",
}
_CANCELLED = 130


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--image", type=path, required=True, metavar="FILE", help="the start picture")
    parser.add_argument("--prompt", required=True, help="describes the scene")
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="nothing in it is overwritten")
    parser.add_argument("--format", choices=("mp4", "png"), default="mp4", help="png is a folder with a file per frame")
    _add_camera(parser)
    _add_model(parser)
    add = parser.add_argument_group("sampling").add_argument
    add("--seed", type=int, metavar="S")
    for name in ("width", "height"):
        add(f"--{name}", type=int, metavar="N", help=f"a multiple of {world.CELL} (default: the model's)")
    add("--frames", type=int, metavar="N", help="stop after so many (default: the whole path)")
    add("--mode", choices=world.MODES, help="default: the one that the model is made for")
    add("--dialect", choices=world.DIALECT_NAMES, help="which implementation to follow (default: the mode's own)")
    add("--refine", action="store_true", help="redraw each chunk with the refiner")
    add = parser.add_argument_group("the bidirectional mode").add_argument
    add("--negative", metavar="PROMPT")
    add("--steps", type=int, metavar="N")
    add("--cfg", type=float)
    add("--shift", type=float)
    add("--vae-tile", type=int, metavar="PIXELS", help="default: one piece, or the largest that fits --memory")
    add("--step-cache", choices=("off", *METHODS), help="its first run on a model calibrates")
    add("--preset", choices=PRESETS, help="the step cache's (default: balanced)")
    add("--budget", type=int, metavar="N", help="the most steps that may be computed")
    add("--recalibrate", action="store_true", default=None, help="compute in full and replace the profile")
    add("--profiles", type=path, metavar="DIR", help="step-cache profiles (default: in your user cache folder)")
    options.add_accelerators(parser)


def _add_camera(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("camera")
    source = group.add_mutually_exclusive_group(required=True).add_argument
    source("--actions", metavar="KEYS", help="keys held for a number of frames, such as w-48,lw-24")
    source("--poses", type=path, metavar="FILE", help="camera-to-world matrices, as .npy or .json")
    add = group.add_argument
    add("--fov", type=float, default=world.FOV, metavar="DEGREES", help="across the picture (default: %(default)g)")
    add("--speed", type=float, default=world.SPEED, help="units a frame (default: %(default)g)")
    add("--turn", type=float, default=world.TURN, metavar="DEGREES", help="a frame (default: %(default)g)")
    add("--keys", choices=list(world.KEY_LAYOUTS), default="diffusers", help="nvlabs swaps a and d with j and l")


def _add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="a diffusers or streaming folder, a DiT file, or tiny-sana-wm")
    for role, what in _PARTS.items():
        add(f"--{role.replace('_', '-')}", type=path, metavar="FILE", help=what)
    add("--tokenizers", type=path, metavar="DIR", help="holds gemma2_tokenizer or gemma3_tokenizer")
    add("--precision", choices=PRECISIONS, default="auto", help="auto is bf16 on GPUs that have it")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:1, mps, ...")


def _camera(args: Namespace) -> "CameraPath":
    from ..families.sana_wm.camera.path import CameraPath

    if args.poses:
        return CameraPath.from_file(args.poses, args.fov)
    return CameraPath.from_actions(args.actions, args.fov, speed=args.speed, turn=args.turn, keys=args.keys)


def _model(args: Namespace, progress: Bars) -> "Model":
    from ..families.opening import open_model

    accel, step_cache = AccelSettings(**given(args, AccelSettings)), step_cache_from(args)
    model = open_model(
        args.model if args.model in TINY_MODELS or Path(args.model).exists() else clean_path(args.model),
        {role: getattr(args, role) for role in _PARTS if getattr(args, role)},
        tokenizers=[args.tokenizers] if args.tokenizers else [],
        precision=args.precision,
        conversions=options.home() / "converted",
        progress=progress,
    )
    return replace(model, accel=accel, step_cache=step_cache)


def run(args: Namespace, progress: Bars) -> CommandResult:
    request = WorldRequest(**given(args, WorldRequest))
    require(*MEDIA)
    from ..data.pixels import open_picture
    from ..devices import pick_device
    from ..files import require_writable

    camera, picture, device = _camera(args), open_picture(args.image), pick_device(args.device)
    require(*MODELS)
    from ..world.output import Recording
    from ..world.plan import plan_walk
    from ..world.walk import walk

    require_writable(args.out)
    plan, result = plan_walk(_model(args, progress), request, picture, camera, device), None
    recording = Recording(args.out, f"world-{request.seed}", args.format)
    with recording.taking() as take:
        try:
            result = walk(plan, take, profiles=args.profiles or options.home() / "profiles", progress=progress)
        except KeyboardInterrupt:
            if not recording.frames:
                raise
    fields = {"files": list(map(str, recording.files)), "frames": recording.frames} | plan.report.as_json()
    if result is None:
        text = f"Cancelled after {recording.frames} of {plan.workload.frames} frames, which are in {recording.path}"
        return CommandResult(text, fields | {"cancelled": True}, _CANCELLED)
    fields |= {"steps": result.steps, "computed_steps": result.computed_steps, "seconds": result.seconds}
    return CommandResult(f"{result.describe()}\n{recording.path}", fields)
