"""From a caption as written to the fixed set of captions that is cached and trained on."""

import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..batches import shuffled
from ..limits import MAX_VARIANTS

_WILDCARD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
# Taggers escape brackets for use in a prompt, and a prompt loses the backslash before it is encoded.
_ESCAPED_BRACKET = re.compile(r"(?<!\\)\\+([][()])")
_PLACEHOLDER = re.compile(r"\[(?:trigger|name)\]", re.IGNORECASE)
# What copying from a terminal or a web page brings along. Joiners are left out, as emoji and Persian need them.
_INVISIBLE = re.compile(r"[\x1b\x7f-\xa0\xad\u200b\u202f\u2060]")
# What goes on with a word. Chinese, Japanese and Korean join words without a space.
_WORD_PART = r"[^\W\u3040-\u9fff\uac00-\ud7af]|-"


@dataclass(frozen=True)
class CaptionRule:
    trigger: str = ""
    prefix: str = ""
    suffix: str = ""
    shuffle: bool = False
    keep: int = 0
    tag_dropout: float = 0.0
    wildcards: bool = False
    alternatives: bool = False
    """One line is chosen, as with wildcards, but braces are text."""
    separator: str = ","
    keep_separator: str = ""
    secondary_separator: str = ""
    variants: int = 8
    seed: int = 0
    class_word: str = ""

    @property
    def chooses_line(self) -> bool:
        return self.wildcards or self.alternatives

    @property
    def varies_tags(self) -> bool:
        return self.shuffle or self.tag_dropout > 0


def compose(text: str, rule: CaptionRule) -> str:
    """The caption before any random choice."""
    return _finish(_affix(text, rule), rule, None)


def variants(text: str, rule: CaptionRule) -> tuple[str, ...]:
    """Captions to draw from uniformly. They depend on the text and the rule alone, so renaming a file keeps them."""
    if not (rule.chooses_line or rule.varies_tags):
        return (compose(text, rule),)
    rng = random.Random(f"{rule.seed}:{text}")
    lines = choices(text)[:MAX_VARIANTS] if rule.chooses_line else [text]
    rounds = min(math.ceil(rule.variants / len(lines)), MAX_VARIANTS // len(lines))
    drawn: Counter[str] = Counter()
    for line in lines:
        affixed = _affix(line, rule)
        for caption in _expand(affixed, rounds, rng) if rule.wildcards else [affixed] * rounds:
            drawn[_finish(caption, rule, rng)] += 1
    # A caption that came up more often stays more likely.
    common = math.gcd(*drawn.values())
    return tuple(caption for caption, count in drawn.items() for _ in range(count // common))


def with_class_word(captions: Sequence[str], rule: CaptionRule) -> tuple[str, ...]:
    """For each class word in turn, each finished caption with it for the trigger word. None without a trigger word."""
    words = filter(None, map(str.strip, rule.class_word.split("|"))) if rule.trigger else ()
    return tuple(word.join(_whole_word(rule.trigger).split(caption)) for word in words for caption in captions)


def choices(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()] or [""]


def unescaped(text: str) -> str:
    return _ESCAPED_BRACKET.sub(r"\1", text)


def invisible_character(text: str) -> str:
    """The first one, or nothing."""
    return match[0] if (match := _INVISIBLE.search(text)) else ""


def has_placeholder(text: str) -> bool:
    """Whether ai-toolkit would put its trigger word somewhere in `text`."""
    return bool(_PLACEHOLDER.search(text))


def _affix(text: str, rule: CaptionRule) -> str:
    text = unescaped(" ".join(part for part in (rule.prefix, text, rule.suffix) if part)).strip()
    if rule.trigger:
        return _PLACEHOLDER.sub(lambda _: rule.trigger, text)
    if not has_placeholder(text):
        return text
    # The blank or comma that set it off goes with it.
    tags = (" ".join(filter(None, tag.split(" "))) for tag in _PLACEHOLDER.sub("", text).split(","))
    return ", ".join(filter(None, tags))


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
    varied = rng is not None and rule.varies_tags
    lifted = False
    if varied or (rule.keep_separator and rule.keep_separator in text):
        head, loose, tail = _split(text, rule)
        # A tag that is the trigger word moves to the front, where it is not dropped.
        lifted = rule.trigger in loose
        loose = [tag for tag in loose if tag != rule.trigger]
        if rng is not None and rule.shuffle:
            loose = shuffled(loose, rng)
        if rng is not None and rule.tag_dropout:
            loose = [tag for tag in loose if rng.random() >= rule.tag_dropout]
        text = ", ".join(head + loose + tail)
    if rule.secondary_separator:
        text = text.replace(rule.secondary_separator, rule.separator)
    if not rule.trigger or _leads(rule.trigger, text) or (not lifted and mentions(rule.trigger, text)):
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
    return head, loose, tail


def _tags(text: str, rule: CaptionRule) -> list[str]:
    return list(filter(None, map(str.strip, text.replace(rule.separator, "\n").split("\n"))))


def _leads(trigger: str, text: str) -> bool:
    """Whether `text` opens with `trigger` as a whole word."""
    return text.startswith(trigger) and text[len(trigger) : len(trigger) + 1] in ("", ",", ".", " ", "\n")


def mentions(trigger: str, text: str) -> bool:
    """Whether `text` has `trigger` anywhere as a whole word."""
    return trigger in text and bool(_whole_word(trigger).search(text))


def _whole_word(word: str) -> re.Pattern[str]:
    return re.compile(f"(?<!{_WORD_PART}){re.escape(word)}(?!{_WORD_PART})")
