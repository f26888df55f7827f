"""How to read a dataset."""

from dataclasses import dataclass
from pathlib import Path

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
