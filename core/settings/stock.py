"""One of ComfyUI's own models, by its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..limits import within
from .declaring import check, setting

TINY_STOCK = "tiny-stock"
EXPERT_SUFFIXES = ("_high_noise", "_low_noise")
"""Of the names of two experts' runs."""
WEIGHT_DTYPES = ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2")
"""Load Diffusion Model's."""

Loras = tuple[tuple[Path, float], ...]
"""Each with its strength."""


def _file(help: str) -> Any:
    return setting(None, help, unset="")


@dataclass(frozen=True)
class StockFiles:
    """A file is a path, or a name in the host's model folders."""

    model: Path
    text_encoders: tuple[Path, ...] = ()
    vae: Path | None = None
    loras: Loras = ()
    low_noise_loras: Loras = ()
    precision: str = "auto"

    text_encoder_type: str | None = setting(None, "The type, as in Load CLIP and DualCLIPLoader.")
    weight_dtype: str = setting("default", "As in Load Diffusion Model.", choices=WEIGHT_DTYPES)
    clip_vision: Path | None = _file("For image-to-video, if the model uses one.")
    audio_vae: Path | None = _file("To train the clips' sound too.")
    low_noise_model: Path | None = _file("A second expert, as Wan 2.2 has.")
    expert_boundary: int = setting(
        0, "The timestep, of 1000, from which the high-noise expert works. 0 is the model's own.", 0, 999
    )
    training_adapter: Path | None = _file("For a turbo model. On only while training.")

    def __post_init__(self) -> None:
        check(self)
        for _, strength in (*self.loras, *self.low_noise_loras):
            within("LoRA strength", strength, -100, 100)
        if self.text_encoder_type and not self.text_encoders:
            raise KilnError("--text-encoder-type is the type of the --text-encoder files: give those, or leave it out.")
        if (self.expert_boundary or self.low_noise_loras) and not self.low_noise_model:
            flag = "--expert-boundary" if self.expert_boundary else "--low-noise-lora"
            raise KilnError(f"{flag} is for a model with two experts: give --low-noise-model, or leave it out.")
