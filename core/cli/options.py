"""Flags that several commands share, and the objects that they stand for."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.types import Dataset
from ..paths import clean_path
from ..progress import Progress
from ..requirements import MEDIA, MODELS, require
from ..settings.accel import METHODS, AccelSettings, StepCacheSettings
from ..settings.cache import CacheSettings, default_name
from ..settings.dataset import DatasetOptions, MediaSpec
from ..settings.declaring import declared
from ..settings.model import PRECISIONS, TINY_MODELS, VaeOptions
from ..settings.train import TrainSettings
from . import stock
from .flags import add_flags, flag_of, given, path

if TYPE_CHECKING:
    import torch

    from ..model.model import Model
    from ..train.trainable import Trainable

_PARTS = {
    "text_encoder": "Qwen3 for Anima, Qwen2.5-VL for HunyuanVideo 1.5",
    "vae": "the family's VAE",
    "glyph_encoder": "ByT5, for HunyuanVideo 1.5",
    "vision_encoder": "SigLIP, for image-to-video",
}
_DEFAULT_TASK = "Default: text, but with --comfyui image-to-video for the models that are made for it."


def home() -> Path:
    """For what the command line keeps between runs: profiles, and caches that were given no folder."""
    require("platformdirs")
    from platformdirs import user_cache_path

    return user_cache_path("framekiln", appauthor=False)


def add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", required=True, help=f"a DiT file, a diffusers folder, or {' or '.join(TINY_MODELS)}")
    for role, what in _PARTS.items():
        action = "append" if role == "text_encoder" else "store"  # ComfyUI's models may have several.
        group.add_argument(flag_of(role), type=path, action=action, metavar="FILE", help=what)
    group.add_argument(
        "--tokenizers",
        type=path,
        metavar="DIR",
        help="a ComfyUI folder, or one that holds the tokenizers' folders (default: the ComfyUI that holds the model)",
    )
    group.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="auto",
        help="auto is bf16 on GPUs that have it, and fp16 on an RTX 20",
    )
    group.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, mps, ...")


def model_from(args: Namespace) -> "Model":
    require("safetensors")
    from ..families.opening import open_model

    name = args.model if args.model in TINY_MODELS or Path(args.model).exists() else clean_path(args.model)
    files = {role: getattr(args, role) for role in _PARTS if getattr(args, role)}
    files |= {"text_encoder": args.text_encoder[-1]} if args.text_encoder else {}
    settings = AccelSettings(**given(args, AccelSettings))
    model = open_model(name, files, tokenizers=_tokenizer_homes(args, Path(name)), precision=args.precision)
    return replace(model, accel=settings)


def add_accelerators(parser: ArgumentParser) -> None:
    add_flags(parser.add_argument_group("speed and memory"), AccelSettings)


def add_step_cache(group: Any, *names: str) -> None:
    """`names` are the settings to offer besides the method."""
    method = declared(StepCacheSettings)["method"].help
    default = "off, or the one that the other flags imply"
    group.add_argument("--step-cache", choices=("off", *METHODS), help=f"{method} Default: {default}.")
    add_flags(group, StepCacheSettings, *names)


def step_cache_from(args: Namespace) -> StepCacheSettings | None:
    chosen = given(args, StepCacheSettings)
    if args.step_cache == "off" or not (args.step_cache or chosen):
        return None
    implied = "magcache" if chosen.keys() & {"threshold", "max_skip", "retention", "table"} else "forecast"
    return StepCacheSettings(args.step_cache or implied, **chosen)


def add_profiles(group: Any) -> None:
    group.add_argument(
        "--profiles", type=path, metavar="DIR", help="Step-cache profiles. Default: in your user cache folder."
    )


def profiles_from(args: Namespace) -> Path:
    return args.profiles or home() / "profiles"


def add_loras(parser: ArgumentParser, purpose: str) -> None:
    add = parser.add_argument_group("LoRAs").add_argument
    add("--lora", type=path, action="append", default=[], metavar="FILE", help=f"{purpose}; may be repeated")
    add("--lora-strength", type=float, action="append", default=[], metavar="X", help="one per --lora (default: 1)")


def with_loras(args: Namespace, model: "Model") -> "Model":
    for file, strength in stock.loras_from(args):
        model = model.with_lora(file, strength)
    return model


def runnable_model(args: Namespace) -> "Model":
    model = model_from(args)
    require(*MEDIA, *MODELS)
    return model


@contextmanager
def trainable_from(
    args: Namespace, library: stock.Library | None, device: "torch.device", progress: Progress, speaks: bool = True
) -> Iterator["Trainable"]:
    """Fills in `args.task`, which follows the model."""
    if library:
        with library.opened(device, progress, speaks) as opened:
            args.task = args.task or opened.stock.task
            yield opened
        return
    model = with_loras(args, runnable_model(args))
    from ..pipeline.trainable import FamilyTrainable

    args.task = args.task or "text"
    yield FamilyTrainable(model, device, vae_from(args))


def _tokenizer_homes(args: Namespace, model: Path) -> list[Path]:
    if args.tokenizers:
        return [args.tokenizers]
    # A ComfyUI that holds the model or this pack, or else comfy-cli's.
    places = [*model.absolute().parents, *Path(__file__).parents, Path.home() / "comfy/ComfyUI"]
    places.append(Path.home() / "Documents/comfy/ComfyUI")
    return [place for place in places if (place / "comfy/text_encoders").is_dir()]


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=path, metavar="SOURCE", help="a folder, or a kohya config or metadata file")
    group = parser.add_argument_group("dataset (a dataset config's own values win)")
    add_flags(group, DatasetOptions)
    about = "Stands for the current folder where the dataset's files name relative paths."
    group.add_argument("--relative-to", type=path, metavar="DIR", help=about)


def dataset_options(args: Namespace) -> DatasetOptions:
    return DatasetOptions(args.source, **given(args, DatasetOptions), config_keys=args.config_keys)


def dataset_from(args: Namespace, media: MediaSpec, progress: Progress, memo_dir: Path | None = None) -> Dataset:
    require(*MEDIA)
    from ..data.load import load_dataset

    options = dataset_options(args)
    if not args.relative_to or not args.relative_to.is_dir():  # A run's may be gone, and need not have mattered.
        return load_dataset(options, media, memo_dir=memo_dir, progress=progress)
    options, memo_dir = replace(options, source=options.source.absolute()), memo_dir and memo_dir.absolute()
    with chdir(args.relative_to):
        return load_dataset(options, media, memo_dir=memo_dir, progress=progress)


def add_vae(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("VAE")
    add_flags(group, VaeOptions, "precision", "tile", "patch_convolutions")
    cudnn = declared(VaeOptions)["cudnn"]
    group.add_argument("--no-cudnn", dest=cudnn.public, action="store_false", help=cudnn.help)
    group.add_argument("--cudnn", dest=cudnn.public, action="store_true", default=True, help="Overrides a config's.")


def vae_from(args: Namespace) -> VaeOptions:
    return VaeOptions(**given(args, VaeOptions))


def add_cache(parser: ArgumentParser, *, builds: bool = True) -> None:
    add_dataset(parser)
    add_model(parser)
    stock.add_arguments(parser)
    add_vae(parser)
    add_accelerators(parser)
    add_loras(parser, "to train on top of")
    group = parser.add_argument_group("cache")
    group.add_argument(
        "--cache-dir", type=path, metavar="DIR", help="default: a folder per dataset in your user cache folder"
    )
    add_flags(group, TrainSettings, "task", help=f"{declared(TrainSettings)['task'].help} {_DEFAULT_TASK}")
    if builds:
        add_flags(group, CacheSettings, "import_foreign", "prune")


def cache_settings_from(args: Namespace) -> tuple[Path, CacheSettings]:
    folder = args.cache_dir or home() / "caches" / default_name(args.source)
    return folder, CacheSettings(vae_from(args), args.task == "image-to-video", **given(args, CacheSettings))
