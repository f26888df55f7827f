"""The sound that goes with an item's frames, and the key that identifies it."""

import numpy as np

from ..media import clips
from ..media.tracks import read_track
from ..media.types import CLIP_SUFFIXES, suffix_of
from .pixels import reading, unchanged
from .types import Item

_SILENCE = 1e-3
"""A peak of -60 dB. Screen recorders and editors write tracks that hold nothing."""


def sound_key(item: Item, fps: int) -> list[object] | None:
    """Equal keys mean equal `load_sound`. None for stills, animations and folders of frames."""
    if item.frames == 1 or item.frame_files or suffix_of(item.path.name) not in CLIP_SUFFIXES:
        return None
    return [item.digest, item.start, item.frames, item.source_fps, fps]


def load_sound(item: Item, fps: int, rate: int) -> np.ndarray | None:
    """float32 [2, length], as long as the item's frames last at `fps`. None if it is silent."""
    with reading(item.path), unchanged(item.path, item.digest, item.stamp):
        origin, true_fps = clips.clock(item.path)
        begin, speed = item.start / fps, 1.0
        if item.source_fps:  # Frames are then counted and not timed, which may change their speed.
            begin, speed = item.timeline[item.start] / true_fps, max(item.source_fps, fps) / true_fps
        samples = read_track(item.path, origin + begin, round(item.frames / fps * rate), round(rate / speed))
    return None if samples is None or np.abs(samples).max() < _SILENCE else samples
