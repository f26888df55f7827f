"""Decode a .latent file, such as one that was kept when decoding failed."""

from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager
from pathlib import Path

from ..paths import clean_path
from ..report import Report
from ..requirements import MEDIA, MODELS, require
from ..settings.model import TINY_MODELS
from . import options
from .display import Bars, CommandResult
from .flags import path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("latent", type=path, metavar="FILE", help="from `sample`, `world`, a node or Save Latent")
    parser.add_argument("--out", type=path, required=True, metavar="DIR", help="nothing in it is overwritten")
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="the one that made the latent; only its VAE is loaded")
    add("--vae", type=path, metavar="FILE", help="the family's VAE")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:1, mps, ...")
    options.add_vae(parser)


def run(args: Namespace, progress: Bars) -> CommandResult:
    settings, report = options.vae_from(args), Report()
    require(*MEDIA, *MODELS)
    from ..devices import pick_device
    from ..families.opening import open_model
    from ..files import require_writable
    from ..sample.decoding import decode_all, from_raw
    from ..sample.keeping import read_latent
    from ..sample.output import save_frames

    raw, device = read_latent(args.latent), pick_device(args.device)
    name = args.model if args.model in TINY_MODELS or Path(args.model).exists() else clean_path(args.model)
    parts = {"vae": args.vae} if args.vae else {}
    model = open_model(name, parts, conversions=options.home() / "converted", progress=progress)
    latent = from_raw(model, raw, str(args.latent))
    require_writable(args.out)
    pixels = decode_all(model, latent, settings, device, report, progress)
    files = [str(save_frames(frames, args.out, args.latent.stem, model.defaults.fps)) for frames in pixels]
    return CommandResult("\n".join([*report.lines(), *files]), {"files": files, **report.as_json()})


def keeping_latent(stem: str, folder: Path) -> AbstractContextManager[None]:
    """In `folder`, or if that disk is full in the user's cache folder."""
    from ..sample.keeping import keeping

    remedy = "give it to `framekiln decode` with the same --model and --vae"
    return keeping(stem, remedy, folder, options.home() / "latents")
