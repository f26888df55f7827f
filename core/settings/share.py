"""How a LoRA is written for others, and what it says about itself."""

from dataclasses import dataclass

from .declaring import check, setting

MAX_STRENGTH = 100


@dataclass(frozen=True)
class ShareSettings:
    dtype: str = setting(
        "bf16",
        "The number format. bf16 and fp16 are half the size of fp32, and same keeps the sources'.",
        choices=("bf16", "fp16", "fp32", "same"),
    )
    rank: int | None = setting(
        None,
        "The highest rank of any layer. A lower one makes a smaller file, and the report says how much is kept.",
        1,
        16384,
        unset="the full rank",
    )
    trigger_word: str = setting("", "What calls the LoRA up in a prompt. Empty keeps the sources'.")
    author: str = setting("", "Shown by LoRA browsers.")
    license: str = setting("", "The licence's name or address, such as CC-BY-4.0.")
    description: str = setting("", "Shown by LoRA browsers.")
    training_metadata: bool = setting(
        True, "Keep the record of the training: its settings, and the names of folders and any caption tags."
    )

    def __post_init__(self) -> None:
        check(self)
