"""sd-scripts' Anima and musubi-tuner's HunyuanVideo 1.5: their own classes, called as their trainers call them."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Caption = dict[str, Tensor]
"""As our cache holds it."""
CAPTION_TOKENS = 55


@dataclass(frozen=True)
class Setting:
    """What a peer's options can change about a step's FLOPs or its memory.

    Keeping checkpoints in RAM is left out: it only adds copies to a setting that fits without it.
    """

    checkpointing: bool
    text_rows: int | None = None
    """sd-scripts pads a caption's states to 512 rows unless it is told otherwise."""
    full_bf16: bool = False
    """The LoRA, its gradients and AdamW's moments in 16 bits."""
    swapped_blocks: int = 0

    def __str__(self) -> str:
        flags = {
            "--gradient_checkpointing": self.checkpointing,
            f"--qwen3_max_token_length {self.text_rows}": self.text_rows,
            "--full_bf16": self.full_bf16,
            f"--blocks_to_swap {self.swapped_blocks}": self.swapped_blocks,
        }
        return " ".join(flag for flag, given in flags.items() if given) or "defaults"


class Peer(ABC):
    title: str
    variable: str
    """Names the checkout."""
    import_root: str
    model_file: str
    """Below the import root."""
    blocks: str
    """The network's attribute."""
    file_prefix = ""
    settings: tuple[Setting, ...]
    compiled_settings: tuple[Setting, ...]
    """Those that may be the fastest to fit once the blocks are compiled."""

    def put_on_path(self) -> None:
        remedy = f"clone https://github.com/kohya-ss/{self.title} and set {self.variable} to that folder"
        if not (checkout := os.environ.get(self.variable)):
            sys.exit(f"{self.variable} is not set: {remedy}.")
        root = Path(checkout).expanduser() / self.import_root
        if not (root / self.model_file).is_file():
            sys.exit(f"{self.variable} is {checkout}, but {root / self.model_file} does not exist: {remedy}.")
        sys.path.append(str(root))

    @abstractmethod
    def caption(self, generator: torch.Generator) -> Caption: ...

    @abstractmethod
    def network(self, depth: int) -> Any:
        """At the published width."""

    @abstractmethod
    def lora(self, net: Any, rank: int) -> Any:
        """On the layers that the peer adapts by default."""

    def quantized(self, net: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights in 8 bits, with `net` prepared for them."""
        raise ValueError(f"{self.title} cannot train this model in 8 bits.")

    @abstractmethod
    def predict(self, net: Any, noisy: Tensor, levels: Tensor, caption: Caption, setting: Setting) -> Tensor: ...


class SdScripts(Peer):
    title = "sd-scripts"
    variable = "SD_SCRIPTS_PATH"
    import_root = ""
    model_file = "library/anima_models.py"
    blocks = "blocks"
    file_prefix = "net."
    settings = (
        Setting(checkpointing=True),
        Setting(checkpointing=True, text_rows=64),
        Setting(checkpointing=False, text_rows=64),
        Setting(checkpointing=False, text_rows=64, full_bf16=True, swapped_blocks=26),  # As many as it allows.
    )
    compiled_settings = settings[1:3]
    _ROWS = 512

    def put_on_path(self) -> None:
        super().put_on_path()
        # These two must learn what is installed before the stand-ins arrive.
        from diffusers import AutoencoderKL  # noqa: F401
        from transformers import CLIPTextModel  # noqa: F401

        _stand_in("cv2")  # Only imported.
        # It only resizes an all-zero mask to the size that it has.
        transforms = SimpleNamespace(
            functional=SimpleNamespace(resize=lambda mask, size, interpolation: mask),
            InterpolationMode=SimpleNamespace(NEAREST=None),
        )
        _stand_in("torchvision", {"transforms": transforms})

    def caption(self, generator: torch.Generator) -> Caption:
        return {
            "states": torch.randn(CAPTION_TOKENS, 1024, generator=generator),
            "t5_ids": torch.randint(32_000, (CAPTION_TOKENS,), generator=generator, dtype=torch.int32),
        }

    def network(self, depth: int) -> Any:
        from library.anima_models import Anima

        return Anima(
            max_img_h=512,
            max_img_w=512,
            max_frames=128,
            in_channels=16,
            out_channels=16,
            patch_spatial=2,
            patch_temporal=1,
            model_channels=2048,
            num_blocks=depth,
            pos_emb_cls="rope3d",
            rope_h_extrapolation_ratio=4.0,
            rope_w_extrapolation_ratio=4.0,
            rope_enable_fps_modulation=False,
            use_adaln_lora=True,
            use_llm_adapter=True,
        )

    def lora(self, net: Any, rank: int) -> Any:
        from networks.lora_anima import create_network

        return create_network(1.0, rank, rank, None, [], net)

    def predict(self, net: Any, noisy: Tensor, levels: Tensor, caption: Caption, setting: Setting) -> Tensor:
        device, dtype = noisy.device, net.dtype
        states, states_mask = _padded(caption["states"], setting.text_rows or self._ROWS, device)
        ids, ids_mask = _padded(caption["t5_ids"].long(), self._ROWS, device)
        return net(
            noisy.to(dtype).requires_grad_(setting.checkpointing),
            levels.to(dtype),
            states.to(dtype).requires_grad_(setting.checkpointing),
            padding_mask=torch.zeros(1, 1, *noisy.shape[-2:], dtype=dtype, device=device),
            target_input_ids=ids,
            target_attention_mask=ids_mask,
            source_attention_mask=states_mask,
        )


class MusubiTuner(Peer):
    title = "musubi-tuner"
    variable = "MUSUBI_PATH"
    import_root = "src"
    model_file = "musubi_tuner/hunyuan_video_1_5/hunyuan_video_1_5_models.py"
    blocks = "double_blocks"
    settings = (Setting(checkpointing=True), Setting(checkpointing=False))
    """Without checkpointing its activations alone are four times the card, so swapping blocks cannot help."""
    compiled_settings = settings[:1]

    def caption(self, generator: torch.Generator) -> Caption:
        return {"states": torch.randn(CAPTION_TOKENS, 3584, generator=generator)}

    def network(self, depth: int) -> Any:
        from musubi_tuner.hunyuan_video_1_5.hunyuan_video_1_5_models import HunyuanVideo_1_5_DiffusionTransformer

        net = HunyuanVideo_1_5_DiffusionTransformer("t2v")
        net.double_blocks = net.double_blocks[:depth]
        return net

    def lora(self, net: Any, rank: int) -> Any:
        from musubi_tuner.networks.lora_hv_1_5 import create_arch_network

        return create_arch_network(1.0, rank, rank, None, [], net)

    def quantized(self, net: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """As --fp8_base --fp8_scaled, which its manual asks for together."""
        from musubi_tuner.hunyuan_video_1_5 import hunyuan_video_1_5_models as models
        from musubi_tuner.modules import fp8_optimization_utils as fp8

        layers = models.FP8_OPTIMIZATION_TARGET_KEYS, models.FP8_OPTIMIZATION_EXCLUDE_KEYS
        weights = fp8.optimize_state_dict_with_fp8(weights, None, *layers, move_to_device=True)
        fp8.apply_fp8_monkey_patch(net, weights)
        return weights

    def predict(self, net: Any, noisy: Tensor, levels: Tensor, caption: Caption, setting: Setting) -> Tensor:
        """Its trainer adds 1 to the timestep, which costs nothing and is left out."""
        device = noisy.device
        # Its trainer's inputs are in fp32, but a CPU's norms refuse mixed types.
        dtype = net.final_layer.linear.weight.dtype if device.type == "cpu" else torch.float32
        without_start_image = functional.pad(noisy, (0, 0, 0, 0, 0, 0, 0, 33))
        states, states_mask = _padded(caption["states"], CAPTION_TOKENS, device)
        glyphs, glyphs_mask = _padded(torch.zeros(0, 1472), 0, device)
        return net(
            hidden_states=without_start_image.to(dtype).requires_grad_(setting.checkpointing),
            timestep=levels * 1000,
            text_states=states.to(dtype).requires_grad_(setting.checkpointing),
            encoder_attention_mask=states_mask,
            byt5_text_states=glyphs.to(dtype).requires_grad_(setting.checkpointing),
            byt5_text_mask=glyphs_mask,
        )


def _padded(rows: Tensor, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A batch of one, and its mask."""
    padded = torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])
    return padded[None].to(device), (torch.arange(length) < len(rows))[None].to(device)


def _stand_in(name: str, members: Mapping[str, Any] | None = None) -> None:
    """For a package that is not installed."""
    if find_spec(name) is None:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(sys.modules[name]).update(members or {})
