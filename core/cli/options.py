"""Flags that several commands share, and the objects that they stand for."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.types import Dataset
from ..errors import KilnError
from ..paths import clean_path
from ..progress import Progress
from ..requirements import MEDIA, MODELS, require
from ..settings import accel
from ..settings.cache import CacheSettings, default_name
from ..settings.dataset import DatasetOptions, MediaSpec
from ..settings.declaring import declared
from ..settings.model import PRECISIONS, TINY_MODELS, VAE_PRECISIONS, VaeOptions
from ..settings.train import TrainSettings
from .flags import add_flags, given, path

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


def home() -> Path:
    """For what the command line keeps between runs: profiles, and caches that were given no folder."""
    from platformdirs import user_cache_path

    return user_cache_path("framekiln", appauthor=False)


def add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", required=True, help=f"a DiT file, a diffusers folder, or {' or '.join(TINY_MODELS)}")
    for role, what in _PARTS.items():
        group.add_argument(f"--{role.replace('_', '-')}", type=path, metavar="FILE", help=what)
    group.add_argument(
        "--tokenizers",
        type=path,
        metavar="DIR",
        help="a ComfyUI folder, or one that holds the tokenizers' folders (default: the ComfyUI that holds the model)",
    )
    group.add_argument("--precision", choices=PRECISIONS, default="auto", help="auto is bf16 on GPUs that have it")
    group.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, mps, ...")


def model_from(args: Namespace) -> "Model":
    require("safetensors")
    from ..families.opening import open_model

    name = args.model if args.model in TINY_MODELS or Path(args.model).exists() else clean_path(args.model)
    files = {role: getattr(args, role) for role in _PARTS if getattr(args, role)}
    settings = accel.AccelSettings(**given(args, accel.AccelSettings))
    model = open_model(name, files, tokenizers=_tokenizer_homes(args, Path(name)), precision=args.precision)
    return replace(model, accel=settings)


def add_accelerators(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("speed and memory").add_argument
    add("--tier", choices=accel.TIERS, help="default: eager")
    add("--attention", choices=accel.BACKENDS, help="default: auto")
    add("--quantize", choices=accel.QUANTIZATIONS, help="the diffusion model (default: off)")
    add("--quantize-text-encoder", choices=accel.QUANTIZATIONS)
    add("--quantize-vae", choices=accel.VAE_QUANTIZATIONS)
    add("--memory", choices=accel.MEMORY_PRESETS, help="offload until the job fits this (default: auto, the GPU's)")
    add("--offload-blocks", type=int, metavar="N", help="at least so many blocks wait in RAM")
    add("--offload-text-encoder", action="store_true")
    add("--cfg-parallel", choices=accel.CFG_PARALLEL, help="run the negative prompt on a second GPU (default: off)")


def add_loras(parser: ArgumentParser, purpose: str) -> None:
    add = parser.add_argument_group("LoRAs").add_argument
    add("--lora", type=path, action="append", default=[], metavar="FILE", help=f"{purpose}; may be repeated")
    add("--lora-strength", type=float, action="append", default=[], metavar="X", help="one per --lora (default: 1)")


def with_loras(args: Namespace, model: "Model") -> "Model":
    if len(args.lora_strength) > len(args.lora):
        raise KilnError("There are more --lora-strength values than --lora files: give at most one for each.")
    for file, strength in zip(args.lora, chain(args.lora_strength, repeat(1.0)), strict=False):
        model = model.with_lora(file, strength)
    return model


def runnable_model(args: Namespace) -> "Model":
    model = model_from(args)
    require(*MEDIA, *MODELS)
    return model


def trainable_from(args: Namespace, device: "torch.device") -> "Trainable":
    model = with_loras(args, runnable_model(args))
    from ..pipeline.trainable import FamilyTrainable

    return FamilyTrainable(model, device, vae_from(args))


def _tokenizer_homes(args: Namespace, model: Path) -> list[Path]:
    if args.tokenizers:
        return [args.tokenizers]
    # A ComfyUI that holds the model or this pack, or else comfy-cli's.
    places = [*model.absolute().parents, *Path(__file__).parents, Path.home() / "comfy/ComfyUI"]
    places.append(Path.home() / "Documents/comfy/ComfyUI")
    return [place for place in places if (place / "comfy/text_encoders").is_dir()]


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=path, metavar="SOURCE", help="a folder, or a kohya config or metadata file")
    group = parser.add_argument_group("dataset (a config's own values win)")
    add_flags(group, DatasetOptions, *(name for name in declared(DatasetOptions) if name != "seed"))
    add_flags(group, DatasetOptions, "seed", prefix="dataset_", default=0)


def dataset_from(args: Namespace, media: MediaSpec, progress: Progress, memo_dir: Path | None = None) -> Dataset:
    require(*MEDIA)
    from ..data.load import load_dataset

    options = DatasetOptions(**given(args, DatasetOptions) | {"seed": args.dataset_seed})
    return load_dataset(options, media, memo_dir=memo_dir, progress=progress)


def add_vae(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("VAE").add_argument
    add("--vae-precision", choices=VAE_PRECISIONS, default="auto")
    add("--vae-tile", type=int, metavar="PIXELS", help="0 turns tiling off (default: the model's)")
    add("--vae-patch-conv", action="store_true", help="convolve a few frames at a time: lossless, less memory")
    add("--no-cudnn", action="store_true", help="turn cuDNN off while the VAE runs")


def vae_from(args: Namespace) -> VaeOptions:
    return VaeOptions(args.vae_precision, args.vae_tile, args.vae_patch_conv, not args.no_cudnn)


def add_cache(parser: ArgumentParser, *, builds: bool = True) -> None:
    add_dataset(parser)
    add_model(parser)
    add_vae(parser)
    add_accelerators(parser)
    add_loras(parser, "to train on top of")
    group = parser.add_argument_group("cache")
    add = group.add_argument
    add("--cache-dir", type=path, metavar="DIR", help="default: a folder per dataset in your user cache folder")
    add_flags(group, TrainSettings, "task", default="text")
    parser.set_defaults(import_kohya=False, prune=False)
    if builds:
        add("--import-kohya", action="store_true", help="take sd-scripts' or musubi-tuner's cache files unless stale")
        add("--prune", action="store_true", help="delete entries that this dataset and model no longer use")


def cache_settings_from(args: Namespace) -> tuple[Path, CacheSettings]:
    folder = args.cache_dir or home() / "caches" / default_name(args.source)
    return folder, CacheSettings(vae_from(args), args.task == "image-to-video", args.import_kohya, args.prune)
