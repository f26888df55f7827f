"""Collecting what the user must be told about a dataset."""

import os
from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path

from ..report import one_line, printable
from .types import Skipped

OURS = "Framekiln's own"
"""The category of skipped files that Framekiln wrote."""
LEFT_OUT = "left out"
NOT_NEEDED = "not needed"
UNUSED_REFERENCE = "unused reference"


class Notes:
    """Warnings and skipped files, each once, in the order in which they came up."""

    def __init__(self, base: Path) -> None:
        self.lead: tuple[str, str, str] | None = None
        """The problem, remedy and name of the first file whose captions went unread."""
        self._base = base
        self._warnings: dict[str, dict[str, None]] = {}
        self._skipped: dict[tuple[str, str], None] = {}

    def warn(self, sentence: str) -> None:
        self._warnings.setdefault(sentence, {})

    def name(self, problem: str, path: str | Path) -> None:
        """Add `path` to the one warning that lists every file with this problem."""
        self._warnings.setdefault(problem, {})[short_name(path, self._base)] = None

    def unread(self, problem: str, remedy: str, path: str | Path) -> None:
        """For a file that may hold captions. If no caption is found at all, the error points to it."""
        self.name(f"{problem}; {remedy}", path)
        self.lead = self.lead or (problem, remedy, short_name(path, self._base))

    def trial(self) -> "Notes":
        """Empty notes, which count only if they are kept."""
        return Notes(self._base)

    def keep(self, trial: "Notes") -> None:
        for problem, names in trial._warnings.items():
            self._warnings.setdefault(problem, {}).update(names)
        self._skipped |= trial._skipped
        self.lead = self.lead or trial.lead

    def skip(self, path: str | Path, reason: str) -> None:
        self._skipped[str(path), reason] = None

    def forget(self, paths: Container[str], categories: tuple[str, ...]) -> None:
        """Take back the skipping of files that have turned out to be something else."""
        self._skipped = {key: None for key in self._skipped if not (key[0] in paths and key[1].startswith(categories))}

    def warnings(self) -> tuple[str, ...]:
        return tuple(
            printable(f"{problem} ({len(names)}): {', '.join(names)}" if names else problem)
            for problem, names in self._warnings.items()
        )

    def named(self) -> dict[str, list[str]]:
        """Each problem with the short names of its files. A plain warning has none."""
        return {problem: list(names) for problem, names in self._warnings.items()}

    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(Skipped(Path(path), printable(reason)) for path, reason in sorted(self._skipped))


def base_folder(source: Path) -> Path:
    """The folder from which a report counts file names."""
    return source if os.path.isdir(source) else source.parent


def short_name(path: str | Path, base: Path) -> str:
    return one_line(str(path).removeprefix(f"{base}{os.sep}"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_reasons(skipped: Iterable[Skipped]) -> str:
    counts = Counter(entry.reason.partition(":")[0] for entry in skipped)
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
