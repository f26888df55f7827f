"""--comfyui: the flags of ComfyUI's own models, and the command line's one way to the host."""

from argparse import ArgumentParser, Namespace
from itertools import chain, repeat
from pathlib import Path

from ...nodes.host.library import Library
from ..errors import KilnError
from ..paths import clean_path
from ..settings.accel import AccelSettings
from ..settings.declaring import declared
from ..settings.model import TINY_MODELS, VaeOptions
from ..settings.stock import TINY_STOCK, Loras, StockFiles
from .flags import add_flags, flag_of, given, path

_LEAVE_OUT = "leave it out"
_FAMILIES_ONLY = {
    "glyph_encoder": "give the file as a further --text-encoder",
    "vision_encoder": "give the file as --clip-vision",
    "tokenizers": _LEAVE_OUT,
    **dict.fromkeys(declared(AccelSettings), _LEAVE_OUT),
    "quantize": "give a quantized file or --weight-dtype",
    "vae_patch_conv": _LEAVE_OUT,
    "vae_precision": _LEAVE_OUT,
    "import_kohya": _LEAVE_OUT,
}
"""By flag, what to do instead."""
_STOCK_ONLY = (*declared(StockFiles), "low_noise_lora", "low_noise_lora_strength")


def add_arguments(parser: ArgumentParser) -> None:
    about = (
        f"With --comfyui, --model is {TINY_STOCK}, a diffusion model or a checkpoint, --text-encoder may be repeated, "
        "and a file may also be a name in ComfyUI's model folders."
    )
    group = parser.add_argument_group("ComfyUI's own models", about)
    add = group.add_argument
    add("--comfyui", type=path, metavar="DIR", help="A ComfyUI, which is imported as a library.")
    add_flags(group, StockFiles)
    add("--low-noise-lora", type=path, action="append", metavar="FILE", help="As --lora, for the second expert.")
    add("--low-noise-lora-strength", type=float, action="append", metavar="X", help="One for each. Default: 1.")


def library_from(args: Namespace) -> Library | None:
    """None for one of our families. Refuses the flags that belong to the other kind of model."""
    passed = {name for name, value in vars(args).items() if value is not None and value is not False}
    if not args.comfyui:
        wanting = [f"--model {TINY_STOCK}"] if args.model == TINY_STOCK else []
        wanting += [flag_of(name) for name in _STOCK_ONLY if name in passed]
        if wanting:
            raise KilnError(f"{wanting[0]} is for ComfyUI's own models: add --comfyui with ComfyUI's folder.")
        return None
    unwanted = [(f"--model {args.model}", "leave --comfyui out")] if args.model in TINY_MODELS else []
    unwanted += [(flag_of(name), remedy) for name, remedy in _FAMILIES_ONLY.items() if name in passed]
    unwanted += [] if getattr(args, "vae_cudnn", True) else [("--no-cudnn", _LEAVE_OUT)]
    if unwanted:
        flag, remedy = unwanted[0]
        raise KilnError(f"{flag} is for the models that Framekiln runs itself, and not for --comfyui: {remedy}.")
    if (
        hasattr(args, "source") and not args.source.exists()
    ):  # The dataset is read only after the model, which may take minutes.
        raise KilnError(f"{args.source} does not exist: give a folder, or a config or metadata file.")
    return Library(args.comfyui, _files(args), VaeOptions(**given(args, VaeOptions)))


def loras_from(args: Namespace, name: str = "lora") -> Loras:
    files, strengths = (getattr(args, each, None) or [] for each in (name, f"{name}_strength"))
    if len(strengths) > len(files):
        flag = flag_of(name)
        raise KilnError(f"There are more {flag}-strength values than {flag} files: give at most one for each.")
    return tuple(zip(files, chain(strengths, repeat(1.0)), strict=False))


def _files(args: Namespace) -> StockFiles:
    return StockFiles(
        Path(args.model) if Path(args.model).exists() else clean_path(args.model),
        tuple(args.text_encoder or ()),
        args.vae,
        loras_from(args),
        loras_from(args, "low_noise_lora"),
        args.precision,
        **given(args, StockFiles),
    )
