"""The flags that would load a node's MODEL, CLIP and VAE again, and what no flag can be found for.

The host's own loaders leave their files' names on what they load. LoRAs and CLIP vision leave none, so those are
looked up in the graph that is running.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ....core.devices import dtype_name
from ....core.settings.stock import TINY_STOCK
from . import recipes, tiny
from .identity import files_of
from .model import StockModel
from .objective import prediction

_LORA_LOADERS = ("LoraLoader", "LoraLoaderModelOnly")
_LEAVE_WEIGHTS = ("ModelSampling", "ModelComputeDtype", "UNETLoader", "CheckpointLoader", "FramekilnTinyStock")
"""How the classes begin that add no patch to a MODEL's weights."""
_FALLBACK_TYPES = {1: "stable_diffusion", 2: "sdxl", 3: "sd3", 4: "hidream"}
"""By the number of files, the types that reach the host's loader as its default one."""
_NAMELESS = "its loader does not say which file it read"

Node = dict[str, Any]


def stock_flags(stock: StockModel, node: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The second table says, by flag, why that is not known."""
    origins = _Origins(stock, _running_graph(), node)
    origins.expert("model", stock.patcher, "lora")
    origins.number_formats()
    origins.text_encoder()
    origins.vae("vae", stock.vae)
    if stock.audio_vae:
        origins.vae("audio_vae", stock.audio_vae)
    if stock.clip_vision:
        origins.from_loader("clip_vision", {"CLIPVisionLoader": ("clip_name", "clip_vision")})
    if stock.low_noise:
        origins.expert("low_noise_model", stock.low_noise, "low_noise_lora")
        origins.flags["expert_boundary"] = stock.boundary or None
    return origins.flags | {"training_adapter": stock.training_adapter}, origins.unknown


def _running_graph() -> dict[str, Node]:
    try:
        from server import PromptServer

        return PromptServer.instance.prompt_queue.get_current_queue_volatile()[0][0][2]
    except (ImportError, AttributeError, IndexError):
        return {}


class _Origins:
    def __init__(self, stock: StockModel, graph: dict[str, Node], node: str | None) -> None:
        self._stock = stock
        self._graph = graph
        self._receiver = graph.get(str(node), {})
        """The node whose inputs are the MODEL, the CLIP and the VAE."""
        if "clip" not in self._receiver.get("inputs", {}):
            self._receiver = next(self._upstream("model"), {})
        self.flags: dict[str, Any] = {"comfyui": Path(folder_paths.__file__).parent}
        self.unknown: dict[str, str] = {}

    def expert(self, flag: str, patcher: Any, lora_flag: str) -> None:
        original = patcher.object_patches_backup.get("model_sampling", patcher.model.model_sampling)
        if prediction(original) != prediction(patcher.get_model_object("model_sampling")):
            self.unknown[flag] = "a node changed what the MODEL predicts"
        elif patcher.get_attachment(recipes.ATTACHMENT) == TINY_STOCK:
            self.flags[flag] = TINY_STOCK
        elif files := files_of(patcher):
            self.flags[flag] = files[0]
        else:
            self.unknown[flag] = _NAMELESS
        if patcher.patches or patcher.injections:
            self._loras(flag, lora_flag)

    def _loras(self, socket: str, flag: str) -> None:
        chain = list(self._upstream(socket, then="model"))[::-1]
        others = [node["class_type"] for node in chain if not node["class_type"].startswith(_LEAVE_WEIGHTS)]
        loras = [node["inputs"] for node in chain if node["class_type"] in _LORA_LOADERS]
        if other := next((name for name in others if name not in _LORA_LOADERS), None if chain else "a node"):
            self.unknown[flag] = f"the MODEL has LoRAs or merged weights, perhaps from {other}"
        elif any(isinstance(lora[name], list) for lora in loras for name in ("lora_name", "strength_model")):
            self.unknown[flag] = "a LoRA's name or strength came over a link"
        else:
            used = [lora for lora in loras if lora["strength_model"]]
            self.flags[flag] = [_listed("loras", lora["lora_name"]) for lora in used]
            self.flags[f"{flag}_strength"] = [lora["strength_model"] for lora in used]

    def number_formats(self) -> None:
        patcher = self._stock.patcher
        given = patcher.cached_patcher_init[1] if files_of(patcher) else ()
        options = next((each for each in given if isinstance(each, dict)), {})
        names = {torch.float8_e4m3fn: "fp8_e4m3fn", torch.float8_e5m2: "fp8_e5m2"}
        if options.get("dtype") in names:
            self.flags["weight_dtype"] = names[options["dtype"]] + ("_fast" if options.get("fp8_optimizations") else "")
        if dtype := patcher.object_patches.get("manual_cast_dtype"):
            self.flags["precision"] = dtype_name(dtype)

    def text_encoder(self) -> None:
        clip = self._stock.clip
        files = files_of(clip.patcher)
        kinds = (
            [each.name.lower() for each in clip.patcher.cached_patcher_init[1] if hasattr(each, "name")]
            if files
            else []
        )
        if clip.layer_idx is not None or clip.tokenizer_options:
            self.unknown["text_encoder"] = "a node set the CLIP's last layer or its tokenizer's options"
        elif clip.patcher.patches and not self._clip_follows_model():
            self.unknown["text_encoder"] = "the CLIP has other LoRAs or strengths than the MODEL"
        elif kinds and not self._is_tiny_stocks(files):
            kind = _FALLBACK_TYPES.get(len(files)) if kinds[0] == "stable_diffusion" else kinds[0]
            self.flags |= {"text_encoder": files, "text_encoder_type": kind}
        elif not self._comes_with_model(files):
            self.unknown["text_encoder"] = "the CLIP came from another checkpoint" if files else _NAMELESS

    def _clip_follows_model(self) -> bool:
        """--lora gives both the same."""

        def loras(socket: str) -> list[Any]:
            found = (node["inputs"] for node in self._upstream(socket) if node["class_type"] in _LORA_LOADERS)
            return [(lora["lora_name"], lora[f"strength_{socket}"]) for lora in found]

        return bool(loras("clip")) and loras("clip") == loras("model")

    def vae(self, flag: str, vae: Any) -> None:
        files = files_of(getattr(vae, "patcher", None))
        if flag == "vae" and self._comes_with_model(files):
            return
        if files and "checkpoint" not in vae.patcher.cached_patcher_init[0].__name__:
            self.flags[flag] = files[0]
        else:
            self.from_loader(
                flag, {"VAELoader": ("vae_name", "vae"), "LTXVAudioVAELoader": ("ckpt_name", "checkpoints")}
            )
            if files and flag in self.unknown:
                self.unknown[flag] = "the VAE came from another checkpoint"

    def from_loader(self, socket: str, loaders: dict[str, tuple[str, str]]) -> None:
        """`loaders` gives by class the input that names the file, and the kind of folder that it lies in."""
        node = next(self._upstream(socket), {})
        widget, kind = loaders.get(node.get("class_type", ""), ("", ""))
        if isinstance(name := node.get("inputs", {}).get(widget), str):
            self.flags[socket] = _listed(kind, name)
        else:
            self.unknown[socket] = _NAMELESS

    def _comes_with_model(self, files: list[Path]) -> bool:
        return bool(files) and (files == files_of(self._stock.patcher) or self._is_tiny_stocks(files))

    def _is_tiny_stocks(self, files: list[Path]) -> bool:
        return self.flags.get("model") == TINY_STOCK and files[0].parent == tiny.FOLDER

    def _upstream(self, socket: str, then: str = "") -> Iterator[Node]:
        """From the nearest node to the loader. After the first, their input of the name `then` is followed."""
        link = self._receiver.get("inputs", {}).get(socket)
        while isinstance(link, list) and link[0] in self._graph:
            yield (node := self._graph[link[0]])
            link = node["inputs"].get(then or socket)


def _listed(kind: str, name: str) -> Path:
    return Path(folder_paths.get_full_path(kind, name) or name)
