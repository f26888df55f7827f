"""From the files that a command names to a StockModel, through the loaders that a workflow would use."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.clip_vision
import comfy.model_detection
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from ....core.devices import pick_dtype
from ....core.errors import KilnError, brief, explained
from ....core.progress import Progress
from ....core.report import Report
from ....core.settings.stock import TINY_STOCK, Loras, StockFiles
from ....core.weights.checkpoint import Checkpoint
from .loras import record_lora
from .model import StockModel
from .tiny import load_tiny_stock

_HOST_NODES = importlib.import_module("nodes")
_PICKLED = (".ckpt", ".pt", ".pth", ".bin")
_MODELS = ("diffusion_models", "checkpoints")
_BY_FILE = "stable_diffusion"
"""The type under which the host goes by the text encoder's file alone."""
_OPEN_CLIP = "transformer.resblocks.0.ln_1.weight"


def load_stock(named: StockFiles, progress: Progress, report: Report) -> StockModel:
    files = _all_located(named)
    progress(f"Loading {files.model.name}", 0, 1)
    patcher, clip, vae = _model(files.model, files, with_clip=not files.text_encoders, with_vae=not files.vae)
    if files.text_encoders:
        progress("Loading the text encoder", 0, 1)
        kind = text_encoder_type(type(patcher.model.model_config), len(files.text_encoders), files.text_encoder_type)
        clip = _text_encoder(files.text_encoders, kind)
        report.engaged["text encoder type"] = kind
    if files.vae:
        vae = _vae(files.vae)
    lacking = {"--text-encoder": clip is None, "--vae": vae is None or vae.first_stage_model is None}
    if flags := [flag for flag, lacks in lacking.items() if lacks]:
        raise KilnError(f"{files.model} does not hold all that the model needs: give {' and '.join(flags)}.")
    patcher, clip = _with_loras(patcher, clip, files.loras)
    low_noise = None
    if files.low_noise_model:
        progress(f"Loading {files.low_noise_model.name}", 0, 1)
        low_noise, _ = _with_loras(_model(files.low_noise_model, files)[0], None, files.low_noise_loras)
    vision = files.clip_vision and _clip_vision(files.clip_vision)
    audio = files.audio_vae and _audio_vae(files.audio_vae)
    stock = StockModel(patcher, clip, vae, vision, audio, low_noise, files.expert_boundary, files.training_adapter)
    stock.check()
    return stock


def located(name: Path, *kinds: str) -> Path:
    """A path as it is, or else a name in the host's folders of these kinds."""
    if name.is_dir():
        raise KilnError(f"{name} is a folder, and ComfyUI loads single files: give the .safetensors file.")
    listed = [] if name.is_absolute() else [folder_paths.get_full_path(kind, str(name)) for kind in kinds]
    file = name if name.exists() else next((Path(path) for path in listed if path), None)
    if file is None:
        folders = [folder for kind in kinds for folder in folder_paths.get_folder_paths(kind) if Path(folder).is_dir()]
        places = ", ".join(dict.fromkeys(folders)) or f"ComfyUI's {kinds[0]} folder"
        raise KilnError(f"{name} is neither a file nor a name in {places}: check the name, or give its whole path.")
    if file.suffix.lower() not in _PICKLED:
        Checkpoint.open(file)  # Refuses a GGUF file or half a download in plain words.
    return file.absolute()


def text_encoder_type(host_class: type, count: int, chosen: str | None = None) -> str:
    """Unless `chosen`, the one whose name begins that of the model's class, or of the nearest class above it.

    The host would take a type with a number of files that its nodes don't offer, and build another encoder.
    """
    offered = {1: _types("CLIPLoader"), 2: _types("DualCLIPLoader"), 3: ["sd3"], 4: ["hidream"]}
    known = sorted({kind for kinds in offered.values() for kind in kinds}, key=len, reverse=True)
    fitting = (kind for base in host_class.__mro__ for kind in known if _plain(base.__name__).startswith(_plain(kind)))
    kind = chosen or next(fitting, _BY_FILE)
    if kind not in known:
        raise KilnError(f"--text-encoder-type is {kind[:40]!r}: choose one of {', '.join(sorted(known))}.")
    if kind not in offered.get(count, ()):
        counts = " or ".join(str(number) for number, kinds in offered.items() if kind in kinds)
        raise KilnError(
            f"For the text encoder type {kind} the number of files is {counts}, not {count}: give a --text-encoder "
            "for each file that the model's workflow loads, or name that workflow's type with --text-encoder-type."
        )
    return kind


def _types(loader: str) -> list[str]:
    return list(getattr(_HOST_NODES, loader).INPUT_TYPES()["required"]["type"][0])


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _all_located(files: StockFiles) -> StockFiles:
    """Before any is read."""

    def model(name: Path) -> Path:
        return name if str(name) == TINY_STOCK else located(name, *_MODELS)

    def loras(named: Loras) -> Loras:
        return tuple((located(name, "loras"), strength) for name, strength in named)

    return replace(
        files,
        model=model(files.model),
        low_noise_model=files.low_noise_model and model(files.low_noise_model),
        # LTX-2 keeps a part of its text encoder, and its audio VAE, in its checkpoint.
        text_encoders=tuple(located(name, "text_encoders", "checkpoints") for name in files.text_encoders),
        audio_vae=files.audio_vae and located(files.audio_vae, "vae", "checkpoints"),
        vae=files.vae and (files.vae if _is_built_in(files.vae) else located(files.vae, "vae")),
        clip_vision=files.clip_vision and located(files.clip_vision, "clip_vision"),
        training_adapter=files.training_adapter and located(files.training_adapter, "loras"),
        loras=loras(files.loras),
        low_noise_loras=loras(files.low_noise_loras),
    )


def _is_built_in(vae: Path) -> bool:
    """Load VAE also lists some that are no file, such as pixel_space."""
    return not vae.suffix and str(vae) in _HOST_NODES.VAELoader.INPUT_TYPES()["required"]["vae_name"][0]


@contextmanager
def _loading(what: str, *files: Path) -> Iterator[None]:
    try:
        with explained():
            yield
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(
            f"ComfyUI cannot load {' and '.join(map(str, files))} as {what} ({brief(error)}): "
            "give the file that the model's workflow loads there, or update ComfyUI."
        ) from error


def _contents(file: Path) -> Mapping[str, Tensor]:
    """For their names and shapes."""
    if file.suffix.lower() in _PICKLED:
        return comfy.utils.load_torch_file(str(file))
    stored = Checkpoint.open(file)
    return {key: torch.empty(stored.shape(key), device="meta") for key in stored.tensors}


def _model(file: Path, files: StockFiles, with_clip: bool = False, with_vae: bool = False) -> tuple[Any, Any, Any]:
    """MODEL, and what a checkpoint has of the CLIP and the VAE."""
    options: dict[str, Any] = {}
    if files.weight_dtype != "default":
        options["dtype"] = torch.float8_e5m2 if "e5m2" in files.weight_dtype else torch.float8_e4m3fn
        options["fp8_optimizations"] = files.weight_dtype.endswith("_fast")
    with _loading("a diffusion model", file):
        if str(file) == TINY_STOCK:
            patcher, clip, vae = load_tiny_stock(options)
        elif not _is_checkpoint(file):
            patcher, clip, vae = comfy.sd.load_diffusion_model(str(file), options), None, None
        elif options.get("fp8_optimizations"):
            raise KilnError(f"ComfyUI has no {files.weight_dtype} for a checkpoint such as {file}: give fp8_e4m3fn.")
        else:
            patcher, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(
                str(file), with_vae, with_clip, embedding_directory=_embeddings(), model_options=options
            )
    if files.precision != "auto":
        dtype = pick_dtype(files.precision, patcher.load_device)
        if dtype == torch.float16 and dtype not in patcher.model.model_config.supported_inference_dtypes:
            raise KilnError(f"ComfyUI does not run {file} in fp16, in which it may overflow: leave --precision out.")
        patcher.set_model_compute_dtype(dtype)
    return patcher, clip, vae


def _is_checkpoint(file: Path) -> bool:
    """Load Diffusion Model would drop what lies beside the network, such as the key that marks SDXL v-prediction."""
    keys = _contents(file)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(keys)
    return len({key.startswith(prefix) for key in keys}) == 2


def _embeddings() -> list[str]:
    return folder_paths.get_folder_paths("embeddings")


def _text_encoder(files: Sequence[Path], kind: str) -> Any:
    with _loading(f"a text encoder of the type {kind}", *files):
        # The host takes what it does not know for a CLIP-L, and leaves that one's weights unset.
        if not any(_OPEN_CLIP in keys or comfy.sd.detect_te_model(keys) for keys in map(_contents, files)):
            raise ValueError("it knows no such weights")
        clip_type = comfy.sd.CLIPType.__members__.get(kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
        return comfy.sd.load_clip(list(map(str, files)), _embeddings(), clip_type)


def _listed(file: Path, kind: str) -> str:
    """The name under which a loader node finds it."""
    folder_paths.add_model_folder_path(kind, str(file.parent), is_default=True)
    return file.name


def _vae(file: Path) -> Any:
    with _loading("a VAE", file):
        return _HOST_NODES.VAELoader().load_vae(_listed(file, "vae") if file.is_absolute() else str(file))[0]


def _audio_vae(file: Path) -> Any:
    with _loading("an audio VAE", file):
        if not any(key.startswith("audio_vae.") for key in _contents(file)):
            return _vae(file)
        from comfy_extras.nodes_lt_audio import LTXVAudioVAELoader

        return LTXVAudioVAELoader.execute(_listed(file, "checkpoints")).args[0]


def _clip_vision(file: Path) -> Any:
    with _loading("a CLIP vision model", file):
        if (vision := comfy.clip_vision.load(str(file))) is None:
            raise ValueError("it knows no such weights")
        return vision


def _with_loras(patcher: Any, clip: Any, loras: Loras) -> tuple[Any, Any]:
    """As Load LoRA applies them, to the text encoder too."""
    for file, strength in loras:
        before = _patch_count(patcher, clip)
        with _loading("a LoRA", file):
            tensors = comfy.utils.load_torch_file(str(file))
            plain, (patcher, clip) = patcher, comfy.sd.load_lora_for_models(patcher, clip, tensors, strength, strength)
        record_lora(plain, patcher, file, strength)
        if _patch_count(patcher, clip) == before:
            raise KilnError(f"The LoRA {file} fits no layer of this model: give one that was made for it.")
    return patcher, clip


def _patch_count(patcher: Any, clip: Any) -> int:
    owners = [patcher, clip.patcher] if clip else [patcher]
    return sum(len(patches) for owner in owners for patches in owner.patches.values())
