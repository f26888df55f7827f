"""Collecting what the user must be told about a dataset."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..report import printable
from .types import Skipped


class Notes:
    """Warnings and skipped files, each once, in the order in which they came up."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._warnings: dict[str, dict[str, None]] = {}
        self._skipped: dict[tuple[str, str], None] = {}

    def warn(self, sentence: str) -> None:
        self._warnings.setdefault(sentence, {})

    def name(self, problem: str, path: str | Path) -> None:
        """Add `path` to the one warning that lists every file with this problem."""
        self._warnings.setdefault(problem, {})[short_name(path, self._base)] = None

    def skip(self, path: str | Path, reason: str) -> None:
        self._skipped[str(path), reason] = None

    def warnings(self) -> tuple[str, ...]:
        return tuple(
            printable(f"{problem} ({len(names)}): {', '.join(names)}" if names else problem)
            for problem, names in self._warnings.items()
        )

    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(Skipped(Path(path), printable(reason)) for path, reason in sorted(self._skipped))


def base_folder(source: Path) -> Path:
    """The folder from which a report counts file names."""
    return source if os.path.isdir(source) else source.parent


def short_name(path: str | Path, base: Path) -> str:
    return str(path).removeprefix(f"{base}{os.sep}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_reasons(skipped: Iterable[Skipped]) -> str:
    counts = Counter(entry.reason.partition(":")[0] for entry in skipped)
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
