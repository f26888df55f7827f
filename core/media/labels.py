"""Drawing a user's text. Pillow's own font has little beyond ASCII, so the system's fonts fill in, letter by letter."""

import unicodedata
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any

from PIL import ImageDraw, ImageFont

from ..report import one_line

_SYSTEM_FONTS = (
    *("segoeui.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttc", "Nirmala.ttf", "LeelawUI.ttf"),
    *("seguiemj.ttf", "seguisym.ttf", "Arial Unicode.ttf"),
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("DroidSansFallbackFull.ttf", "NotoSansDevanagari-Regular.ttf", "NotoSansThai-Regular.ttf", "Symbola.ttf"),
)
"""Windows', macOS's and Linux's. Pillow looks for each in the system's font folders."""
_NO_LETTER = "\U0010ffff"
_ELLIPSIS = "..."
_LONGEST = 1000

Font = Any


class Lettering:
    def __init__(self, size: int) -> None:
        self.size = size
        self.line_height = round(1.35 * size)
        self.lacking: set[str] = set()
        """The letters that no font has. They are written as their code, such as [U+732B]."""

    def width(self, line: str) -> int:
        return round(sum(font.getlength(text) for font, text in self._runs(line)))

    def lines(self, text: str, width: int, most: int = 1) -> list[str]:
        """Broken at blanks where there are any. What does not fit ends in dots."""
        rest = "".join(map(self._legible, _tidy(text)))
        lines: list[str] = []
        while self.width(rest) > width:
            last = len(lines) + 1 == most
            room = width - last * self.width(_ELLIPSIS)
            end = next(n for n in range(1, len(rest) + 1) if self.width(rest[: n + 1]) > room)
            if last:
                return [*lines, rest[:end] + _ELLIPSIS]
            end = blank if (blank := rest.rfind(" ", 0, end + 1)) > end // 2 else end
            lines.append(rest[:end])
            rest = rest[end:].lstrip()
        return [*lines, rest]

    def draw(self, pen: ImageDraw.ImageDraw, corner: tuple[int, int], lines: list[str], colour: Any) -> None:
        for number, line in enumerate(lines):
            left, baseline = corner[0], corner[1] + self.size + number * self.line_height
            for font, text in self._runs(line):
                pen.text((left, baseline), text, colour, font, anchor="ls")
                left += font.getlength(text)

    def _legible(self, letter: str) -> str:
        if _font_with(letter) is not None:
            return letter
        self.lacking.add(letter)
        return f"[U+{ord(letter):04X}]"

    def _runs(self, line: str) -> list[tuple[Font, str]]:
        """In one font if one has it all, which keeps joined and right-to-left scripts whole."""
        letters = set(line)
        for name in _font_names(ascii_only=line.isascii()):
            if all(_has(name, letter) for letter in letters):
                return [(_font(name, self.size), line)]
        return [(_font(name or "", self.size), "".join(run)) for name, run in groupby(line, _font_with)]


def _tidy(text: str) -> str:
    """Without the invisible marks that choose between an emoji's forms."""
    composed = unicodedata.normalize("NFC", " ".join(text[:_LONGEST].split()))
    return one_line(composed).translate(dict.fromkeys(map(ord, "\ufe0e\ufe0f")))


@cache
def _font_with(letter: str) -> str | None:
    return next((name for name in _font_names(ascii_only=letter.isascii()) if _has(name, letter)), None)


@cache
def _font_names(*, ascii_only: bool) -> list[str]:
    """The empty name is Pillow's own font."""
    found = []
    for name in () if ascii_only else _SYSTEM_FONTS:
        with suppress(OSError):
            _font(name, 16)
            found.append(name)
    return [*found, ""]


@cache
def _has(name: str, letter: str) -> bool:
    """A font draws the same box for every letter that it lacks."""
    own, box = (_font(name, 16).getmask(each) for each in (letter, _NO_LETTER))
    return letter == " " or (own.size, bytes(own)) != (box.size, bytes(box))


@cache
def _font(name: str, size: int) -> Font:
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
