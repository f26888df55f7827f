"""From the path that a user gives to its subsets. Only configs and metadata files are opened."""

from pathlib import Path

from .folders import walk
from .notes import Notes
from .scan import Scanner
from .subsets import Subset


def discover(source: Path, scanner: Scanner, notes: Notes) -> list[Subset]:
    return walk(source, scanner, notes)
