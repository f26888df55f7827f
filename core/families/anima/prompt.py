"""ComfyUI's prompt syntax: `(words)` weighs 1.1 times more, `(words:1.5)` sets a weight, `\\(` is literal."""

import math
import re

_BRACKET = re.compile(r"(?<!\\)[()]")
_WEIGHT = re.compile(r"(.+):([^:]*)", re.DOTALL)
_MAX_DEPTH = 64


def weighted_spans(text: str, weight: float = 1.0, depth: int = 0) -> list[tuple[str, float]]:
    """The text in pieces, each with its weight. Brackets that don't pair up are ordinary characters."""
    spans: list[tuple[str, float]] = []
    done = opened = level = 0
    for bracket in _BRACKET.finditer(text) if depth < _MAX_DEPTH else ():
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
