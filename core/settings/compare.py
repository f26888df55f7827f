"""What a grid of checkpoints is asked to show."""

import re
from dataclasses import dataclass

from ..errors import KilnError
from ..limits import MAX_SEED, within
from .declaring import check, setting

BEST, LAST, ALL = "best", "last", "all"
USUAL_COLUMNS = 6
MAX_CELLS = 500


@dataclass(frozen=True)
class CompareSettings:
    prompts: tuple[str, ...] = ()
    """Lines, which may end in kohya's options. None at all stands for the run's preview prompts."""
    strengths: tuple[float, ...] = (1.0,)
    checkpoints: str = setting(
        "",
        f"Steps, {BEST}, {LAST} or {ALL}, such as: 500, 1000, {BEST}. "
        f"Empty is up to {USUAL_COLUMNS} from across the run, with the best and the last.",
    )
    seed: int | None = setting(
        None, "Of every row.", 0, MAX_SEED, unset="0, or with the run's preview prompts their own"
    )

    def __post_init__(self) -> None:
        check(self)
        for strength in self.strengths:
            within("LoRA strength", strength, -100, 100)
        for word in self.chosen():
            if word not in (BEST, LAST, ALL) and not (word.isdecimal() and len(word) < 10):
                raise KilnError(f"checkpoints holds {word[:40]!r}: give steps, {BEST}, {LAST} or {ALL}.")

    def chosen(self) -> list[str]:
        return self.checkpoints.lower().replace(",", " ").split()


def parse_strengths(text: str) -> tuple[float, ...]:
    if "." not in text and re.search(r"\d,\d", text):  # 0,5 may be a half.
        raise KilnError(f"strengths is {text[:40]!r}, which can be read two ways: write numbers as 0.5, 1.")
    try:
        return tuple(map(float, text.replace(",", " ").split())) or (1.0,)
    except ValueError:
        raise KilnError(f"strengths is {text[:40]!r}: give numbers, such as 0.5, 1.") from None
