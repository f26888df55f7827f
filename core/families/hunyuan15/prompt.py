"""A prompt as HunyuanVideo 1.5's two text encoders see it.

The template's whitespace differs between ComfyUI, musubi-tuner and diffusers, and changes the embeddings. This is
ComfyUI's, so that a LoRA trains on what its user samples with.
"""

import re
from typing import Any

from ...errors import KilnError
from ...report import printable
from ..shared import check_length

MAX_GLYPH_BYTES = 4096
"""ByT5 takes a token for each byte, and holds a bias for every pair of tokens."""

_SYSTEM = "\n".join(
    [
        "You are a helpful assistant. Describe the video by detailing the following aspects:",
        "1. The main content and theme of the video.",
        "2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects.",
        "3. Actions, events, behaviors temporal relationships, physical movement changes of the objects.",
        "4. background environment, light, style and atmosphere.",
        "5. camera angles, movements, and transitions used in the video.",
    ]
)
_OPENING = f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n<|im_start|>user\n"
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
_QUOTES = (('"', '"'), ("‘", "’"), ("“", "”"))


def templated(text: str) -> str:
    return _OPENING + (text or " ") + _CLOSING


def token_ids(tokenizer: Any, text: str) -> tuple[list[int], int]:
    """The ids of the templated text, and how many of them precede the user's words."""
    opening = tokenizer.encode(_OPENING, add_special_tokens=False)
    ids = tokenizer.encode(templated(printable(text)), add_special_tokens=False)
    check_length(len(ids) - len(opening))
    return ids, len(opening)


def glyph_ids(text: str) -> list[int]:
    """ByT5 ids for the quoted spans, which the model should draw as lettering. Empty without quotes."""
    spans = [span for left, right in _QUOTES for span in re.findall(f"{left}(.*?){right}", printable(text))]
    if not spans:
        return []
    lettering = "".join(f'Text "{span}". ' for span in spans).encode()
    if len(lettering) > MAX_GLYPH_BYTES:
        raise KilnError(
            f"The text has {len(lettering):,} bytes of lettering in quotation marks, more than the "
            f"{MAX_GLYPH_BYTES:,} that are allowed: quote only the words that should appear in the video."
        )
    return [byte + 3 for byte in lettering] + [1]
