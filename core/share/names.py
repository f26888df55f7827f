"""What a module's name tells without the model: the part that it is in, its layer and its block."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ..weights.lora_keys import TRAINING_WRAPPERS

KOHYA = "lora_unet_"

_DENOISER = re.compile(
    r"lora_(prior_)?unet_+|lora_transformer_|lycoris_"
    r"|((base_model|model|transformer|unet|net|pipe|dit|module)\.)*(diffusion_model\.)?"
)
_TEXT = re.compile(
    r"lora_(?:prior_)?te(?P<kohya>\d?)_|text_encoder(?:_(?P<diffusers>\d))?\."
    r"|text_encoders\.(?:(?P<host>\w+)\.)?transformer\."
)
_CLIP = ("text_model", "text_projection")
_BLOCK = re.compile(r"(.*?(?:block|layer|refiner)s?)_(\d{1,4})(?:_|$)(.*)")


class Block(NamedTuple):
    stack: str
    number: int


@dataclass(frozen=True, order=True)
class LayerName:
    """Equal for all spellings of one name."""

    text_encoder: int
    """0 for the diffusion model, 2 for a second CLIP, and 1 for any other. Their layers' names tell those apart."""
    flat: str
    bias: bool = False

    @property
    def block(self) -> Block | None:
        """Of the diffusion model."""
        match = None if self.text_encoder else _BLOCK.fullmatch(self.flat)
        return Block(match[1], int(match[2])) if match else None

    @property
    def kind(self) -> str:
        """What layers of different blocks have in common."""
        kind = self.flat
        while (match := _BLOCK.fullmatch(kind)) and match[3]:
            kind = match[3]
        return kind


def parse_name(module: str, *, bias: bool = False) -> tuple[str, LayerName]:
    """The prefix that the trainer put first, and the layer."""
    text = _TEXT.match(module)
    prefix = text or _DENOISER.match(module)
    assert prefix
    flat = TRAINING_WRAPPERS.sub("", module[prefix.end() :].replace(".", "_"))
    if not text:
        return prefix[0], LayerName(0, flat, bias)
    second = flat.startswith(_CLIP) and bool({"2", "clip_g"} & set(text.groups()))
    return prefix[0], LayerName(2 if second else 1, flat.removeprefix("model_"), bias)


def by_reach(prefix: str) -> int:
    """For sorting: first the prefixes that ComfyUI reads for every model."""
    general = (KOHYA, "lora_te", "diffusion_model.", "text_encoders.")
    return next((place for place, start in enumerate(general) if prefix.startswith(start)), len(general))
