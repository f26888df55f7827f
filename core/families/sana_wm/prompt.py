"""Prompts through Gemma-2. Padding is never computed: it lies to the right, where no token looks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import KilnError
from ...model.base import Loaded
from ...report import Report, printable
from ..shared import embeddable

MAX_TOKENS = 300


def encode_prompt(loaded: Loaded, text: str, report: Report | None = None) -> Tensor:
    """[tokens, width] on the CPU. Gemma reads the instruction that the model was trained with; the DiT does not."""
    from diffusers.pipelines.sana_wm.pipeline_sana_wm import DEFAULT_CHI_PROMPT

    tokenizer = loaded.tokenizers["tokenizer"]
    instruction = "\n".join(DEFAULT_CHI_PROMPT)
    first = len(tokenizer.encode(instruction)) - 1  # The instruction's last token, a space, joins the first word.
    states = _states(loaded, token_ids(tokenizer, instruction + text, first + MAX_TOKENS - 1, "prompt", report))
    return torch.cat([states[:1], states[first:]])


def encode_negative(loaded: Loaded, text: str, report: Report | None = None) -> Tensor:
    """Without the instruction."""
    return _states(loaded, token_ids(loaded.tokenizers["tokenizer"], text, MAX_TOKENS, "negative prompt", report))


def token_ids(tokenizer: Any, text: str, limit: int, title: str, report: Report | None) -> list[int]:
    ids = tokenizer.encode(printable(text))
    if not ids or ids[0] != tokenizer.bos_token_id:
        raise KilnError(f"The tokenizer in {tokenizer.name_or_path} adds no start token: use Gemma's own tokenizer.")
    if len(ids) > limit and report is not None:
        report.note(f"The {title} is {len(ids) - limit} tokens too long, and its end was left out.")
    return ids[:limit]


@torch.no_grad()
def _states(loaded: Loaded, ids: Sequence[int]) -> Tensor:
    gemma = loaded.nets["text_encoder"]
    return gemma(embeddable(ids, gemma.embed_tokens)[None], use_cache=False).last_hidden_state[0].cpu()
