"""From a caption as written to the fixed set of captions that is cached and trained on."""

import math
import random
import re
from collections import Counter
from dataclasses import dataclass

from ..batches import shuffled
from ..limits import MAX_VARIANTS

_WILDCARD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class CaptionRule:
    trigger: str = ""
    prefix: str = ""
    suffix: str = ""
    shuffle: bool = False
    keep: int = 0
    tag_dropout: float = 0.0
    wildcards: bool = False
    separator: str = ","
    keep_separator: str = ""
    secondary_separator: str = ""
    variants: int = 8
    seed: int = 0

    @property
    def varies_tags(self) -> bool:
        return self.shuffle or self.tag_dropout > 0


def compose(text: str, rule: CaptionRule) -> str:
    """The caption before any random choice."""
    return _finish(_affix(text, rule), rule, None)


def variants(text: str, rule: CaptionRule) -> tuple[str, ...]:
    """Captions to draw from uniformly. They depend on the text and the rule alone, so renaming a file keeps them."""
    if not (rule.wildcards or rule.varies_tags):
        return (compose(text, rule),)
    rng = random.Random(f"{rule.seed}:{text}")
    lines = choices(text)[:MAX_VARIANTS] if rule.wildcards else [text]
    rounds = min(math.ceil(rule.variants / len(lines)), MAX_VARIANTS // len(lines))
    drawn: Counter[str] = Counter()
    for line in lines:
        affixed = _affix(line, rule)
        for caption in _expand(affixed, rounds, rng) if rule.wildcards else [affixed] * rounds:
            drawn[_finish(caption, rule, rng)] += 1
    # A caption that came up more often stays more likely.
    common = math.gcd(*drawn.values())
    return tuple(caption for caption, count in drawn.items() for _ in range(count // common))


def choices(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()] or [""]


def _affix(text: str, rule: CaptionRule) -> str:
    return " ".join(part for part in (rule.prefix, text, rule.suffix) if part).strip()


def _expand(text: str, count: int, rng: random.Random) -> list[str]:
    """`count` readings of `text`. Each wildcard deals out all of its options before it repeats one."""
    readings = [""] * count
    end = 0
    for match in _WILDCARD.finditer(text):
        options = [match[0][0]] if match[1] is None else match[1].split("|")
        dealt = shuffled((shuffled(options, rng) * math.ceil(count / len(options)))[:count], rng)
        literal = text[end : match.start()]
        for index, option in enumerate(dealt):
            readings[index] += literal + option
        end = match.end()
    return [(reading + text[end:]).strip() for reading in readings]


def _finish(text: str, rule: CaptionRule, rng: random.Random | None) -> str:
    if rng is not None and rule.varies_tags:
        head, loose, tail = _split(text, rule)
        if rule.shuffle:
            loose = shuffled(loose, rng)
        if rule.tag_dropout:
            loose = [tag for tag in loose if rng.random() >= rule.tag_dropout]
        text = ", ".join(head + loose + tail)
    elif rule.keep_separator and rule.keep_separator in text:
        text = ", ".join(tag for part in _split(text, rule) for tag in part)
    if rule.secondary_separator:
        text = text.replace(rule.secondary_separator, rule.separator)
    if not rule.trigger or _leads(rule.trigger, text):
        return text
    return f"{rule.trigger}, {text}" if text else rule.trigger


def _split(text: str, rule: CaptionRule) -> tuple[list[str], list[str], list[str]]:
    """The tags that stay in front, those that may move or go, and those that stay at the end."""
    if rule.keep_separator and rule.keep_separator in text:
        front, _, rest = text.partition(rule.keep_separator)
        middle, _, back = rest.partition(rule.keep_separator)
        back = back.replace(rule.keep_separator, "\n")
        head, loose, tail = _tags(front, rule), _tags(middle, rule), _tags(back, rule)
    else:
        tags = _tags(text, rule)
        keep = rule.keep or int(bool(rule.trigger and tags and _leads(rule.trigger, tags[0])))
        head, loose, tail = tags[:keep], tags[keep:], []
    return head, [tag for tag in loose if tag != rule.trigger], tail


def _tags(text: str, rule: CaptionRule) -> list[str]:
    return list(filter(None, map(str.strip, text.replace(rule.separator, "\n").split("\n"))))


def _leads(trigger: str, text: str) -> bool:
    """Whether `text` opens with `trigger` as a whole word."""
    return text.startswith(trigger) and text[len(trigger) : len(trigger) + 1] in ("", ",", ".", " ", "\n")
