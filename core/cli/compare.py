"""Make a labelled grid of a run's checkpoints, by prompts and strengths, beside the base model."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..requirements import MEDIA, require
from ..settings.compare import CompareSettings
from ..settings.declaring import declared
from ..settings.request import Request
from . import options, stock
from .display import Bars, CommandResult
from .flags import add_flags, given, path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--run", type=path, required=True, metavar="DIR", help="The run's folder.")
    prompt = (
        "May be repeated, and may end in kohya's --w, --h, --f, --d, --s, --l and --n. Default: the run's previews'."
    )
    add("--prompt", action="append", default=[], help=prompt)
    add("--out", type=path, required=True, metavar="PNG", help="The grid. One of clips is an MP4.")
    strengths = "A row for each. Default: 1."
    add("--strength", type=float, action="extend", nargs="+", default=[], metavar="X", help=strengths)
    add_flags(parser, CompareSettings)
    options.add_model(parser)
    stock.add_arguments(parser)
    options.add_vae(parser)
    options.add_accelerators(parser)
    options.add_loras(parser, "to have in every cell")
    group = parser.add_argument_group("sampling")
    add_flags(group, Request, *(name for name in declared(Request) if name not in ("batch", "seed")))
    group.add_argument("--image", type=path, metavar="FILE", help="The first frame of a clip, or the picture to edit.")
    parser.set_defaults(task=None)


def run(args: Namespace, progress: Bars) -> CommandResult:
    settings = CompareSettings(tuple(args.prompt), tuple(args.strength) or (1.0,), **given(args, CompareSettings))
    shared = Request("", **given(args, Request), vae=options.vae_from(args))
    if not (args.run.is_dir() or args.low_noise_model):  # Before the model, which may take minutes.
        raise KilnError(f"{args.run} is not a folder: give the one that was passed to `train --run`.")
    if args.out.suffix.lower() not in (".png", ".mp4") or args.out.is_dir():
        raise KilnError(f"--out is {args.out}: name a .png file, or for clips an .mp4 file.")
    library = stock.library_from(args)
    require(*MEDIA, "safetensors")
    from ..data.pixels import open_picture
    from ..devices import pick_device
    from ..files import require_writable
    from ..pipeline.compare.comparison import compare_checkpoints, runs_at
    from ..pipeline.compare.subject import FamilySubject

    require_writable(args.out.parent)
    shared = replace(shared, start_image=open_picture(args.image)) if args.image else shared
    model: Any
    with options.trainable_from(args, library, device := pick_device(args.device), progress) as model:
        subject = library.subject(model) if library else FamilySubject(model.model, device)
        comparison = compare_checkpoints(subject, runs_at(args.run, subject.experts), settings, shared, progress)
    report = comparison.report
    if (file := _free(args.out, comparison.suffix)) != args.out:
        why = "it would replace another file" if file.stem != args.out.stem else "clips take .mp4, and pictures .png"
        report.note(f"The grid is not named {args.out.name}, as {why}.")
    comparison.save(file)
    fields = {"picture": str(file), "cells": comparison.as_json(), **report.as_json()}
    return CommandResult("\n".join([*report.lines(), comparison.outcome(file)]), fields)


def _free(file: Path, suffix: str) -> Path:
    """Only an earlier grid is replaced."""
    from ..files import unused_name
    from ..pipeline.compare.comparison import is_grid

    file = file if file.suffix.lower() == suffix else file.with_suffix(suffix)
    return unused_name(file.parent, file.stem, suffix) if file.exists() and not is_grid(file) else file
