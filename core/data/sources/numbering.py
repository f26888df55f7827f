"""The order of a target's several references, and where one is missing."""

import re
from collections.abc import Collection, Container, Iterable

from .scan import fold, stem_of

UNNUMBERED = -1
"""`a.png` or `control_path`, which comes first."""
MISSING = "missing"
"""The problem of a file that holds the place of a reference that is not there."""

_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})", re.DOTALL)


def target_and_number(name: str, stems: Container[str]) -> tuple[str, int] | None:
    """Which of the folded `stems` the file `name` is a reference of. `a_1.png` goes to `a_1` before it goes to `a`."""
    stem = fold(stem_of(name))
    if stem in stems:
        return stem, UNNUMBERED
    match = _NUMBERED.fullmatch(stem)
    return (match[1], int(match[2])) if match and match[1] in stems else None


class Numbering:
    """People count from 0 or from 1, so the numbers of all targets tell what one of them lacks."""

    def __init__(self, targets: Iterable[Collection[int]]) -> None:
        lowest = {tuple(sorted(numbers)[:2]) for numbers in targets if numbers}
        self._after_unnumbered = 0 if (UNNUMBERED, 0) in lowest else 1
        starts = {numbers[0] for numbers in lowest} or {UNNUMBERED}
        # A lone reference may go without a number where several start at 0.
        self._first = 0 if 0 in starts and self._after_unnumbered else min(*starts, 1)

    def lacking(self, numbers: Collection[int], least: int = 1) -> int | None:
        """The first number that is left out, or that would have to follow for there to be `least`."""
        expected = UNNUMBERED if UNNUMBERED in numbers else self._first
        for number in sorted(numbers):
            if number != expected:
                return expected
            expected = self._after_unnumbered if number == UNNUMBERED else number + 1
        return expected if len(numbers) < least else None
