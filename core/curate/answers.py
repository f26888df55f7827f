"""From what a language model answered to a caption: one plain paragraph, with the trigger word in front."""

import re
from typing import NamedTuple

EMPTY = "the answer was empty; try another seed or encoder"
REASONING = "the answer was all reasoning; raise max_tokens"
REFUSED = "the encoder declined to describe it; write the caption yourself, or try another encoder"
NO_SENTENCE = "the answer reached max_tokens before a sentence ended; raise max_tokens"

_REASONING_ENDS = re.compile(r"</think(?:ing)?>|<channel\|>", re.I)
_REASONING_STARTS = re.compile(r"<think(?:ing)?>|<\|channel>|\A\W*(?:thinking|thought) process\b", re.I)
_TOKEN = re.compile(r"<\|\w+\|?>|<\w+\|>|</?(?:bos|eos|pad|unused\d+|(?:start|end)_of_\w+|caption|answer)>")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
_NOT_PROSE = re.compile(r"^[ \t]*(?:```\w*|[-*_=]{3,}|#{1,6} .{0,60}(?<![.!?]))[ \t]*$", re.M)
_LINE_MARK = re.compile(r"^[ \t]*(?:(?:#{1,6}|[-*+•>]|\d{1,2}[.)])[ \t]+)+", re.M)
_BOLD_LABEL = re.compile(r"^\*\*[^*\n]{1,30}(?::\*\*|\*\*:)", re.M)
# An underscore within a word belongs to a tag, such as long_hair.
_EMPHASIS = re.compile(r"\*+|`+|(?<!\w)_{1,2}(?=[^\W_])|(?<=[^\s_])_{1,2}(?!\w)")
_MEDIA = r"(?:image|picture|photo|photograph|video clip|video|clip|frames)"
_PREAMBLE = re.compile(
    r"(?:sure|okay|ok|certainly|of course|absolutely|alright)[,.!]\s*"
    r"|(?:here(?:['’]s| is| are)|below is|based on)\b[^\n.:]*"
    r"\b(?:caption|description|tag|sentence)s?\b[^\n.:]*[:.\n]\s*"
    rf"|(?:(?:{_MEDIA}|final|short|detailed) )?(?:caption|description|answer|assistant|model)(?::|\n)\s*",
    re.I,
)
_OPENING = re.compile(
    rf"(?:(?:this|the|these) {_MEDIA} (?:shows?|depicts?|features?|captures?|displays?)(?::\s*| )"
    rf"|in (?:this|the) {_MEDIA}, (?:we (?:can )?see )?|this is an? (?:image|picture) of )",
    re.I,
)
_AFTERWORD = re.compile(
    r"(?:(?<=[.!?\"”])\s+|\n\s*)(?:let me know|would you like|do you want|i hope|hope this|feel free|\(?note:).*",
    re.I | re.S,
)
_REFUSAL = re.compile(
    r"(?:(?:unfortunately|sorry), )?(?:sorry[,.]|as an ai\b|i apologi[sz]e"
    r"|i(?:['’]m| am) (?:\w+ )?(?:sorry|afraid|unable|not able|programmed)"
    r"|i (?:can['’]?t|cannot|can not|won['’]t|will not|must decline|do not|don['’]t)\b"
    r"|please (?:provide|upload|share|attach)|there is no (?:image|picture) (?:attached|provided))|抱歉|对不起|我无法",
    re.I,
)
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)(?<!\b[ei]\.[ge])[.!?][\"”’)]?(?=\s|$)|[。！？]"
)
_QUOTES = {'"': '"', "“": "”", "'": "'", "‘": "’", "「": "」", "«": "»"}


class Answer(NamedTuple):
    text: str
    cut: bool = False
    """It reached the length limit."""


class NoCaption(Exception):
    """Says why, and what to do."""


def cleaned(answer: Answer) -> str:
    """Raises `NoCaption`. Quotation marks within the text stay, as they set off writing in the picture."""
    text = _REASONING_ENDS.split(answer.text)[-1]
    if _REASONING_STARTS.search(text):
        raise NoCaption(REASONING)
    text = _without_markup(text).strip()
    while preamble := _PREAMBLE.match(text):
        text = text[preamble.end() :]
    text = _unquoted(_one_paragraph(_AFTERWORD.sub("", text)), answer.cut)
    if _REFUSAL.match(text):
        raise NoCaption(REFUSED)
    if opening := _OPENING.match(text):
        text = text[opening.end() :]
        text = text[:1].upper() + text[1:]
    if answer.cut:
        text = text[: max((end.end() for end in _SENTENCE_END.finditer(text)), default=0)]
    if not any(map(str.isalnum, text)):
        raise NoCaption(NO_SENTENCE if answer.cut else EMPTY)
    return text


def with_trigger(text: str, trigger: str, names_subject: bool) -> str:
    """`trigger` first and nowhere else. A sentence that needs it gets "the subject", unless it names a style."""
    if not (trigger := " ".join(trigger.split()).strip(", ")):
        return text
    word = rf"(?<![\w-]){re.escape(trigger)}(?![\w-])"
    text = re.sub(rf"^(?:{word}[,.:]\s*)+|,\s*{word}(?=\s*(?:[,.]|$))|^{word}$", "", text, flags=re.I)
    opens = re.match(word, text, re.I)
    rest = text[opens.end() :] if opens else text
    if names_subject:
        rest = re.sub(rf"(?:\b(?:an?|the) )?{word}", "the subject", rest, flags=re.I)
    else:
        rest = re.sub(rf" ?{word}", "", rest, flags=re.I)
    return trigger + rest if opens or not rest else f"{trigger}, {rest}"


def _without_markup(text: str) -> str:
    text = _UNPRINTABLE.sub("", _TOKEN.sub("", text))
    return _EMPHASIS.sub("", _BOLD_LABEL.sub("", _LINE_MARK.sub("", _NOT_PROSE.sub("", text))))


def _one_paragraph(text: str) -> str:
    """A list's items, which end in no punctuation, get commas."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    return " ".join([*(line + "," * line[-1].isalnum() for line in lines[:-1]), *lines[-1:]])


def _unquoted(text: str, cut: bool) -> str:
    if not (closing := _QUOTES.get(text[:1])):
        return text
    inner = text[1:].removesuffix(closing)
    if inner == text[1:]:
        return inner if cut and closing not in inner else text
    # "OPEN" hangs above "EXIT" also starts and ends with one. There the next mark closes, and so follows no blank.
    following = re.search(rf"(.)[{text[0]}{closing}](?!(?<=\w.)\w)", inner)
    return text if following and following[1] != " " else inner.strip()
