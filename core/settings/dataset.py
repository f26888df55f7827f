"""How to read a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .declaring import setting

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
    fps: int = 24
    patch: int = 2
    """Latent cells along one side of a token, as the shift by resolution counts them."""
    references: int = 0
    """The most reference pictures that an item may have."""
    seen_by_text: tuple[str, ...] = ()
    """Which of "start" and "references" the text encoder is shown."""
    sound_rate: int = 0
    """Samples a second at which clips' sound is trained, or 0."""
    frame_offset: int = 1
    """Clip lengths are 1, or this plus a multiple of `frame_step`."""

    @property
    def frame_rule(self) -> str:
        """For messages."""
        return f"{'1 or ' if self.frame_offset > 1 else ''}{self.frame_step}n+{self.frame_offset}"

    def frames_within(self, length: int) -> int:
        """The longest clip that the model takes and `length` frames can fill."""
        return 1 if length < self.frame_offset else length - (length - self.frame_offset) % self.frame_step


STAND_IN = MediaSpec(1024, video=True)
"""For looking at a dataset before its model is known."""


@dataclass(frozen=True)
class DatasetOptions:
    """What the user asks for. A config's own values win over these, as they do over a kohya command line.

    The ranges are the nodes'. The values are checked as a config's are, when the dataset is read.
    """

    source: Path
    resolution: int | None = setting(None, "Buckets have the area of this square.", 16, 8192, step=16)
    frames: int | None = setting(None, "Clip length, 4n+1 on most models.", 1, 4097)
    trigger_word: str = setting("", "Goes first in every caption that lacks it.")
    batch_size: int = setting(1, "Items per batch.", 1, 1024)
    frame_extraction: str = setting(
        "head", "Which windows of a clip are used, as in musubi-tuner.", choices=FRAME_EXTRACTIONS
    )
    frame_stride: int = setting(1, "Frames between windows, for slide.", 1, 10000)
    frame_sample: int = setting(1, "Windows per clip, for uniform.", 1, 10000)
    allow_uncaptioned: bool = setting(False, "Go on even if no file has a caption.")
    shuffle_tags: bool = setting(False, "Shuffle comma-separated tags.")
    keep_tags: int = setting(0, "Leading tags that are never shuffled or dropped.", 0, 1000)
    tag_dropout: float = setting(0.0, "The chance that a tag is left out.", 0, 1)
    caption_variants: int = setting(8, "Captions cached per item when they vary.", 1, 256)
    flip: bool = setting(False, "Also train on mirror images.")
    alpha_mask: bool = setting(False, "Weight the loss by each picture's alpha.")
    validation_split: float = setting(0.0, "The share held out for a validation loss.", 0, 0.9)
    seed: int = setting(0, "For caption variants and the split.", 0, 2**31, public="dataset_seed")
    class_word: str = setting(
        "",
        "Turns output preservation on: with this word, such as dog, in the trigger word's place, "
        "the LoRA is held to what the base model gives. Several, such as dog | cat | person, hold more.",
    )
    reference_folders: str = setting(
        "",
        "For edit models: the folders of the references, in order, with ; between them. "
        "Empty finds folders such as references, control_1 or before.",
    )
    resolutions: str = setting(
        "", "Instead of resolution, several, such as 512, 768, 1024. An epoch has every file once at each."
    )
    config_keys: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Keys of a kohya dataset config that apply where the source is silent, and a folder's `reg_data_dir`."""
