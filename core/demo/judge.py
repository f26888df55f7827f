"""Plain pixel rules for what a generated picture shows. Pictures are float arrays [height, width, 3] in 0..1."""

import numpy as np

from .shapes import COLOURS, MOTIONS, NEW_MOTION, PAPER

_MIN_AREA = 0.02


def ink(picture: np.ndarray) -> np.ndarray:
    """Where the picture is clearly not paper."""
    return np.abs(picture * 255 - PAPER).max(axis=-1) > 90


def colour_of(picture: np.ndarray) -> str | None:
    """The named colour nearest to the ink's median."""
    mask = ink(picture)
    if mask.mean() < _MIN_AREA:
        return None
    median = np.median(picture[mask], axis=0) * 255
    return min(COLOURS, key=lambda name: float(np.linalg.norm(median - COLOURS[name])))


def is_ring(picture: np.ndarray) -> bool:
    """There is paper around the ink's centre, and ink in every one of 16 directions from it."""
    mask = ink(picture)
    if mask.mean() < _MIN_AREA:
        return False
    offsets = np.argwhere(mask) - _centre(mask)
    sectors = np.floor(np.arctan2(*offsets.T) / np.pi * 8) % 16
    return bool(np.hypot(*offsets.T).min() > 0.06 * min(mask.shape)) and len(set(sectors)) == 16


def motion_of(clip: np.ndarray) -> str | None:
    """From the first frame to the last: growing if the ink's area doubles, else where its centre went."""
    first, last = ink(clip[0]), ink(clip[-1])
    if min(first.mean(), last.mean()) < _MIN_AREA:
        return None
    if last.sum() >= 2 * first.sum():
        return NEW_MOTION
    travel = (_centre(last) - _centre(first))[::-1] / min(first.shape)
    name = max(MOTIONS, key=lambda name: float(travel @ MOTIONS[name]))
    return name if travel @ MOTIONS[name] > 0.1 else None


def _centre(mask: np.ndarray) -> np.ndarray:
    return np.argwhere(mask).mean(axis=0)
