"""Inspect, export or merge LoRA files, without their model."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..requirements import MEDIA, require
from ..settings.share import ShareSettings
from .display import Bars, CommandResult
from .flags import add_flags, given, path

_SOURCE = "a LoRA, or a run's folder"


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, purpose: str) -> Any:
        own = actions.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        own.add_argument("--json", action="store_true", default=SUPPRESS, help="print the result as one JSON object")
        return own

    inspect = action("inspect", "Show a LoRA's model, the rank really used, where its weight sits, and its metadata.")
    export = action("export", "Write a LoRA for sharing: smaller, named, and with its trigger word and licence.")
    merge = action("merge", "Write the exact sum of several LoRAs.")
    for one in (inspect, export):
        one.add_argument("file", type=path, metavar="FILE", help=_SOURCE)
        one.add_argument("--checkpoint", metavar="STEP", help="of a run: a step, or best (default: its newest LoRA)")
    merge.add_argument("files", type=path, nargs="+", metavar="FILE", help=_SOURCE)
    each: dict[str, Any] = {"action": "append", "default": []}
    merge.add_argument("--strength", type=float, metavar="X", help="one per FILE, in order (default: 1)", **each)
    merge.add_argument(
        "--block-weights", metavar="TEXT", help='one per FILE, in order, such as "0-9=0.5, text=0"', **each
    )
    for writer in (export, merge):
        writer.add_argument("--out", type=path, required=True, metavar="FILE", help="a .safetensors file, or a folder")
        add_flags(writer, ShareSettings, "rank", "trigger_word", "author", "license", "description")
        writer.add_argument("--thumbnail", type=path, metavar="FILE", help="a picture for LoRA browsers")
    add_flags(export, ShareSettings, "dtype", "training_metadata")
    add_flags(merge, ShareSettings, "dtype", default="same", help="The number format. Default: same as the sources'.")


def run(args: Namespace, progress: Bars) -> CommandResult:
    require(*MEDIA, "safetensors")
    from ..share.card import read_thumbnail
    from ..share.export import export_lora
    from ..share.inspection import inspect_lora
    from ..share.merge import Ingredient, merge_loras
    from ..share.picking import merge_name, name_of, pick_lora

    if args.action == "inspect":
        found = inspect_lora(pick_lora(args.file, args.checkpoint), progress)
        return CommandResult(found.text(), found.as_json())
    settings = ShareSettings(**given(args, ShareSettings))
    thumbnail = read_thumbnail(args.thumbnail) if args.thumbnail else None
    if args.action == "export":
        lora = pick_lora(args.file, args.checkpoint)
        written = export_lora(lora, _file(args.out, name_of(lora)), settings, thumbnail, progress)
    else:
        if max(len(args.strength), len(args.block_weights)) > len(args.files):
            raise KilnError(
                "There are more --strength or --block-weights values than files: give at most one for each."
            )
        loras = [pick_lora(file) for file in args.files]
        ingredients = [
            Ingredient(lora, 1.0 if strength is None else strength, blocks or "")
            for lora, strength, blocks in zip_longest(loras, args.strength, args.block_weights)
        ]
        written = merge_loras(ingredients, _file(args.out, merge_name(loras)), settings, thumbnail, progress)
    return CommandResult(written.text(str(written.file)), written.as_json())


def _file(out: Path, name: str) -> Path:
    if out.suffix.lower() in (".ckpt", ".pt", ".bin", ".gguf", ".safetensor", ".sft") and not out.is_dir():
        raise KilnError(f"--out is {out}, but a LoRA is written as safetensors: end its name in .safetensors.")
    return out if out.suffix.lower() == ".safetensors" else out / f"{name}.safetensors"
