"""What a dataset is to the rest of the project."""

from dataclasses import dataclass, field
from pathlib import Path

from ..media.types import Size
from ..settings.dataset import DatasetOptions


@dataclass(frozen=True)
class Mask:
    """Where an item's loss weights come from: the picture's own alpha, or the red channel of another picture."""

    path: Path
    digest: str
    alpha: bool


@dataclass(frozen=True)
class Reference:
    """A picture that the model is given, as the one to edit is. The sizes mean what an item's do."""

    path: Path
    digest: str
    size: Size
    bucket: Size
    resized: Size | None = None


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
    cache_directory: Path | None = None
    """Where musubi-tuner keeps this item's cache, if the config says so. It may not exist."""
    source_fps: float | None = None
    """The config's frame rate, which selects musubi-tuner's frame dropping. None resamples by timestamp."""
    resized: Size | None = None
    """The size before the centre crop. None is the least that covers the bucket."""
    interpolation: str = "lanczos"
    mask: Mask | None = None
    references: tuple[Reference, ...] = ()
    class_variants: tuple[str, ...] = ()
    """For output preservation: each of `variants` with the class word in place of the trigger word."""
    regularisation: bool = False
    timeline: tuple[int, ...] = field(default=(), repr=False)
    """The source frame shown at each frame of the resampled clip, shared by its windows. Empty for a still."""
    frame_files: tuple[tuple[Path, str], ...] = field(default=(), repr=False)
    """Path and digest of each frame, when the clip is a folder of pictures."""
    keyframe: tuple[int, int] | None = field(default=None, repr=False)
    """Number and timestamp of the source frame from which this window can be decoded."""
    stamp: str = field(default="", repr=False, compare=False)
    """The file's size and times when it was hashed."""


@dataclass(frozen=True)
class Clip:
    """How much of a clip is trained on."""

    path: Path
    found: int
    """Frames that decode."""
    resampled: int
    """Frames at the model's rate."""
    used: int
    """Resampled frames that lie in a window."""
    needed: int
    """The shortest window asked for."""


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str
    """A category, then a colon and the details."""


@dataclass(frozen=True)
class Dataset:
    options: DatasetOptions
    items: tuple[Item, ...]
    skipped: tuple[Skipped, ...] = ()
    warnings: tuple[str, ...] = ()
    clips: tuple[Clip, ...] = ()
