"""A source, boiled down: lists of files that share their settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .scan import File

Dialect = Literal["plain", "sd", "musubi"]


class SourceEntry(NamedTuple):
    """One picture or clip, with the files that go with it."""

    media: File
    caption_file: File | None = None
    caption: str | None = None
    """The caption that a metadata file gives."""
    mask: File | None = None
    frames: tuple[File, ...] = ()
    """The pictures in `media`, if that is a folder of frames."""
    alternatives: bool = False
    """Each line of the caption is a caption."""
    repeats: int | None = None
    """Instead of the subset's."""
    references: tuple[File, ...] = ()

    @property
    def captioned(self) -> bool:
        return self.caption_file is not None or self.caption is not None


@dataclass(frozen=True)
class Subset:
    name: str
    entries: list[SourceEntry]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Config keys that have a value, after inheritance."""
    dialect: Dialect = "plain"
    group: int = 0
    media: Literal["pictures", "clips", "both"] = "both"
    cache_directory: Path | None = None
    reference_folders: tuple[Path, ...] = ()
    """Those that were known by their names. A config's are among the settings."""
