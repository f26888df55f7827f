"""How captions are written."""

from dataclasses import dataclass

from .declaring import check, setting

PRESETS = ("character", "style", "description")
KEEP, REPLACE = "keep", "replace"


@dataclass(frozen=True)
class CaptionSettings:
    preset: str = setting(
        "character",
        "What the captions leave out, for the LoRA to learn: a character's looks, the style, or nothing.",
        choices=PRESETS,
    )
    trigger_word: str = setting("", "Goes first in each new caption.")
    existing_captions: str = setting(
        KEEP,
        "replace writes each caption anew, once for these settings, and keeps the old text in .previous.",
        choices=(KEEP, REPLACE),
    )
    instruction: str = setting("", "What the encoder is asked about each picture or clip, in place of the preset.")
    max_tokens: int = setting(256, "The longest answer. One that is cut off ends at its last whole sentence.", 16, 4096)
    clip_frames: int = setting(6, "Frames shown of a clip, spread over its whole length.", 1, 32)
    picture_size: int = setting(
        768, "Pictures are scaled down to the area of this square, and frames to a quarter of it.", 128, 2048, step=32
    )
    temperature: float = setting(0.3, "Higher gives more varied wording. 0 always takes the likeliest word.", 0, 2)
    seed: int = setting(0, "For the wording. With replace, a new seed writes every caption again.", 0, 2**31)

    def __post_init__(self) -> None:
        check(self)
