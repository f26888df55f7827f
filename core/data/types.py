"""What a dataset is to the rest of the project. Imports nothing heavy: the nodes read it at start-up."""

from dataclasses import dataclass
from pathlib import Path

Size = tuple[int, int]
"""Width, height."""

FRAME_EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")


@dataclass(frozen=True)
class MediaSpec:
    """What a model trains on."""

    resolution: int
    """Default side of the square whose area the buckets keep."""
    frames: int = 1
    """Default clip length."""
    video: bool = False
    size_step: int = 16
    frame_step: int = 4
    """Clip lengths are `frame_step * n + 1`."""
    fps: int = 24


@dataclass(frozen=True)
class DatasetOptions:
    """What the user asks for. A config's own values win over these, as they do over a kohya command line."""

    source: Path
    resolution: int | None = None
    frames: int | None = None
    trigger_word: str = ""
    batch_size: int = 1
    frame_extraction: str = "head"
    frame_stride: int = 1
    frame_sample: int = 1
    allow_uncaptioned: bool = False
    shuffle_tags: bool = False
    keep_tags: int = 0
    tag_dropout: float = 0.0
    caption_variants: int = 8
    flip: bool = False
    alpha_mask: bool = False
    validation_split: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Item:
    """One picture, or one window of one clip, in one bucket."""

    path: Path
    digest: str
    """Hash of the file's bytes."""
    size: Size
    """As a viewer shows it."""
    bucket: Size
    caption: str
    """The caption with trigger word, prefix and suffix, before any random choice."""
    variants: tuple[str, ...]
    """The captions to train on, at least one. A step draws one of them uniformly."""
    start: int = 0
    frames: int = 1
    repeats: int = 1
    batch_size: int = 1
    group: int = 0
    """Which of a config's datasets this belongs to. A batch holds one bucket of one group."""
    subset: str = ""
    """The name of the item's folder, for LoRA metadata."""
    loss_weight: float = 1.0
    flip: bool = False
    """Also train on the mirror image."""
    validation: bool = False
    caption_dropout: float | None = None
    """The config's rate. None leaves it to the trainer."""
    caption_dropout_every: int = 0
    """Drop the caption in every nth epoch."""


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str


@dataclass(frozen=True)
class Dataset:
    options: DatasetOptions
    items: tuple[Item, ...]
    skipped: tuple[Skipped, ...] = ()
    warnings: tuple[str, ...] = ()
