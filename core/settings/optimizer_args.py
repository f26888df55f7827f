"""Optimizer arguments in kohya's form: `betas=0.9,0.99 eps=1e-8`. Values are read as literals, and never run."""

import ast
import math
import re
import shlex
from typing import Any

from ..errors import KilnError

_LONGEST = 500
_NAME = re.compile(r"(?:^|(?<=[\s,]))([A-Za-z_]\w*)\s*=")
_FORM = "write them as betas=0.9,0.99 eps=1e-8"


def parse_arguments(text: str) -> dict[str, Any]:
    """By name, in alphabetical order. Each pair may stand in quotes, as on kohya's command line."""
    if len(text) > _LONGEST:
        raise KilnError(f"optimizer_args has {len(text):,} characters: give at most {_LONGEST}.")
    try:
        before, *pairs = _NAME.split(" ".join(shlex.split(text)))
    except ValueError:
        raise KilnError(f"optimizer_args has an unclosed quote or ends in a backslash: {_FORM}.") from None
    if before.strip():
        raise KilnError(f"optimizer_args holds {before.strip()[:40]!r}, which is no name=value: {_FORM}.")
    arguments: dict[str, Any] = {}
    for name, value in zip(pairs[::2], pairs[1::2], strict=True):
        if name in arguments:
            raise KilnError(f"optimizer_args gives {name} twice: give it once.")
        arguments[name] = _value(name, value.strip().rstrip(","))
    return dict(sorted(arguments.items()))


def normal_form(text: str) -> str:
    """The same for any two spellings of the same arguments."""
    return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in parse_arguments(text).items())


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _value(name: str, text: str) -> Any:
    if text.isidentifier():
        return {"true": True, "false": False, "none": None}.get(text.lower(), text)
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = None
    if is_number(value):
        return value
    if isinstance(value, tuple | list) and all(map(is_number, value)):
        return tuple(value)
    raise KilnError(
        f"optimizer_args gives {name} as {text[:40]!r}: give a number, numbers with commas, True, False or one word."
    )
