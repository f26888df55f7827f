"""A prompt as Anima's two tokenizers see it.

The syntax is ComfyUI's: `(words)` weighs 1.1 times more, `(words:1.5)` sets a weight, and `\\(` is literal.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from ...report import printable
from ..shared import check_length

_BRACKET = re.compile(r"(?<!\\)[()]")
_WEIGHT = re.compile(r"(.+):([^:]*)", re.DOTALL)
_MAX_DEPTH = 64


def tokenize(tokenizers: Mapping[str, Any], text: str, weighted: bool) -> tuple[list[int], list[int], list[float]]:
    """Qwen's ids, T5's ids, and a weight for each of T5's."""
    qwen = tokenizers["tokenizer"]
    t5 = tokenizers["t5_tokenizer"]
    qwen_ids: list[int] = []
    t5_ids: list[int] = []
    weights: list[float] = []
    text = printable(text)
    for words, weight in weighted_spans(text) if weighted else [(text, 1.0)]:
        qwen_ids += qwen.encode(words, add_special_tokens=False)
        t5_ids += t5.encode(words, add_special_tokens=False)
        weights += [weight] * (len(t5_ids) - len(weights))
    check_length(max(len(qwen_ids), len(t5_ids)))
    # Like the host, and unlike sd-scripts' zeros, an empty text is the state of one padding token.
    qwen_ids = qwen_ids or [qwen.convert_tokens_to_ids("<|endoftext|>")]
    return qwen_ids, [*t5_ids, t5.convert_tokens_to_ids("</s>")], [*weights, 1.0]


def weighted_spans(text: str, weight: float = 1.0, depth: int = 0) -> list[tuple[str, float]]:
    """The text in pieces, each with its weight. Brackets that don't pair up are ordinary characters."""
    if depth >= _MAX_DEPTH:
        return [(_unescaped(text), weight)] if text else []
    spans: list[tuple[str, float]] = []
    done = opened = level = 0
    for bracket in _BRACKET.finditer(text):
        if bracket[0] == "(":
            opened = opened if level else bracket.start()
            level += 1
        elif level:
            level -= 1
            if not level:
                spans.append((_unescaped(text[done:opened]), weight))
                spans += weighted_spans(*_inner(text[opened + 1 : bracket.start()], weight), depth + 1)
                done = bracket.end()
    spans.append((_unescaped(text[done:]), weight))
    return [span for span in spans if span[0]]


def _inner(text: str, outer: float) -> tuple[str, float]:
    match = _WEIGHT.fullmatch(text)
    try:
        if match and math.isfinite(weight := float(match[2])):
            return match[1], weight
    except ValueError:
        pass
    return text, outer * 1.1


def _unescaped(text: str) -> str:
    return re.sub(r"\\([()])", r"\1", text)
