"""A preview prompt with kohya's options after it: `a red ring --w 640 --h 480 --d 7 --n blurry`."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ..errors import KilnError
from .declaring import declared
from .request import Request

OPTIONS = {"w": "width", "h": "height", "f": "frames", "d": "seed", "s": "steps", "l": "cfg", "n": "negative"}
_OPTION = re.compile(r"(?<!\S)--([a-z][a-z0-9_]{0,31})(?!\S)", re.IGNORECASE)


@dataclass(frozen=True)
class PreviewLine:
    prompt: str
    options: tuple[tuple[str, str], ...]
    """Names without their dashes, and values."""

    @classmethod
    def parse(cls, line: str) -> "PreviewLine":
        prompt, *rest = _OPTION.split(line)
        options = tuple(zip(map(str.lower, rest[::2]), map(str.strip, rest[1::2]), strict=True))
        return cls(prompt.rstrip() if options else prompt, options)

    def request(self, shared: Request) -> Request:
        """The line's own options win over the `shared` settings."""
        changes: dict[str, Any] = {}
        for name, text in self.options:
            if name not in OPTIONS:
                continue
            if (field := OPTIONS[name]) in changes:
                raise KilnError(f"--{name} is given twice in one line: keep one.")
            kind = declared(Request)[field].kind
            try:
                changes[field] = kind(text)
            except ValueError:
                wanted = "a whole number" if kind is int else "a number"
                raise KilnError(f"--{name} is {text[:40]!r}: give {wanted}, and put the prompt first.") from None
        return replace(shared, prompt=self.prompt, **changes)

    def unused(self) -> list[str]:
        return [f"--{name}" for name, _ in self.options if name not in OPTIONS]


def prompt_lines(text: str) -> tuple[str, ...]:
    lines = map(str.strip, text.splitlines())
    return tuple(line for line in lines if line and not line.startswith("# "))  # A comment in kohya's files.
