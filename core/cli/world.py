"""Walk through a picture along a camera path, with SANA-WM."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..paths import clean_path
from ..requirements import MEDIA, MODELS, require
from ..settings.accel import AccelSettings
from ..settings.model import PRECISIONS, TINY_MODELS
from ..settings.world import CameraSettings, WorldRequest
from . import options
from .decode import keeping_latent
from .display import Bars, CommandResult
from .flags import Once, add_flags, given, path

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
    parser.add_argument("--prompt", action=Once, required=True, help="describes the scene")
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="nothing in it is overwritten")
    parser.add_argument("--format", choices=("mp4", "png"), default="mp4", help="png is a folder with a file per frame")
    _add_camera(parser)
    _add_model(parser)
    group = parser.add_argument_group("sampling")
    add_flags(group, WorldRequest, "seed", "width", "height", "frames", "mode", "dialect", "refine")
    group = parser.add_argument_group("the bidirectional mode")
    add_flags(group, WorldRequest, "negative", "steps", "cfg", "shift", "vae_tile")
    options.add_step_cache(group, "preset", "budget", "recalibrate")
    options.add_profiles(group)
    options.add_accelerators(parser)


def _add_camera(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("camera")
    source = group.add_mutually_exclusive_group(required=True).add_argument
    source("--actions", metavar="KEYS", help="keys held for a number of frames, such as w-48,lw-24")
    source("--poses", type=path, metavar="FILE", help="camera-to-world matrices, as .npy or .json")
    add_flags(group, CameraSettings)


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

    settings = given(args, CameraSettings)
    if args.poses:
        return CameraPath.from_file(args.poses, settings.get("fov", CameraSettings.fov))
    return CameraPath.from_actions(args.actions, **settings)


def _model(args: Namespace, progress: Bars) -> "Model":
    from ..families.opening import open_model

    accel = AccelSettings(**given(args, AccelSettings))
    step_cache = options.step_cache_from(args)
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
    request = WorldRequest(args.prompt, **given(args, WorldRequest))
    require(*MEDIA)
    from ..data.pixels import open_picture
    from ..devices import pick_device
    from ..files import require_writable

    camera, picture, device = _camera(args), open_picture(args.image), pick_device(args.device)
    require(*MODELS)
    from ..media.parameters import parameters_text
    from ..world.output import Recording
    from ..world.plan import plan_walk
    from ..world.walk import walk

    require_writable(args.out)
    model = _model(args, progress)
    plan, result = plan_walk(model, request, picture, camera, device), None
    about = {
        "Seed": request.seed,
        "Model": model.name,
        "Actions": args.actions,
        "Poses": args.poses and args.poses.name,
    }
    parameters = parameters_text(request.prompt, request.negative, about)
    recording = Recording(args.out, f"world-{request.seed}", args.format, parameters)
    with keeping_latent(f"world-{request.seed}", args.out), recording.taking() as take:
        try:
            result = walk(plan, take, profiles=options.profiles_from(args), progress=progress)
        except KeyboardInterrupt:
            if not recording.frames:
                raise
    fields = {"files": list(map(str, recording.files)), "frames": recording.frames} | plan.report.as_json()
    if result is None:
        text = f"Cancelled after {recording.frames} of {plan.workload.frames} frames, which are in {recording.path}"
        return CommandResult(text, fields | {"cancelled": True}, _CANCELLED)
    fields |= {"steps": result.steps, "computed_steps": result.computed_steps, "seconds": result.seconds}
    return CommandResult(f"{result.describe()}\n{recording.path}", fields)
