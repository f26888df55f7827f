"""How blurred a picture is, and which pictures nearly repeat each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from .thumbnails import thumbnail

FORMAT = 1
"""Raise this with any change to what a `Look` holds."""

BLURRED = 1.3
"""The least `Look.blur` that is pointed out."""

_SIDE = 512
_REBLUR = 1.5
_EDGE_SHARE = 0.01
_FAINTEST_EDGE = 1.0
_HASH_SIDE, _FREQUENCIES = 32, 8
_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_HASH_SIDE) + 0.5) / _HASH_SIDE)
_MOST_OTHER_BITS = 10
_COLOUR_SIDE = 6
_MOST_OTHER_COLOUR = 0.3
_ROWS_AT_ONCE = 512


class Look(NamedTuple):
    """Made of plain values, so that it survives being remembered as JSON."""

    blur: float
    """The standard deviation of the blur on its sharpest edges, in pixels at up to 512 px. 0 if it has no edges."""
    shapes: str
    """A perceptual hash, in hexadecimal."""
    colours: str
    """Its pixels at 6x6, likewise."""


def look_at(path: str) -> Look:
    image = thumbnail(path, _SIDE)
    grey = image.convert("L")
    small = np.asarray(grey.resize((_HASH_SIDE, _HASH_SIDE), Image.Resampling.LANCZOS), np.float64)
    spectrum = (_COSINES @ small @ _COSINES.T).ravel()
    # Symmetric pictures have many zeros, whose signs would be noise.
    bits = spectrum > np.median(spectrum) + 0.05 * np.abs(spectrum[1:]).mean()
    colours = image.resize((_COLOUR_SIDE, _COLOUR_SIDE), Image.Resampling.BOX)
    return Look(
        round(_blur(np.asarray(grey, np.float32)), 2), np.packbits(bits).tobytes().hex(), colours.tobytes().hex()
    )


def _blur(grey: np.ndarray) -> float:
    """Blurring again flattens a sharp edge much and a soft one little, whatever their contrast.

    Only the sharpest of the strong edges count, so a soft background is no fault.
    """
    offsets = np.arange(-4, 5)
    if min(grey.shape) < 2 * len(offsets):
        return 0.0
    weights = np.exp(-0.5 * (offsets / _REBLUR) ** 2, dtype=np.float32)
    again = grey
    for _ in range(2):
        rows = len(again) - len(offsets) + 1
        shifted = [weight * again[start : start + rows] for start, weight in enumerate(weights / weights.sum())]
        again = np.transpose(sum(shifted))
    before, after = _slopes(grey[4:-4, 4:-4]), _slopes(again)
    edges = after >= max(np.quantile(after, 1 - _EDGE_SHARE), _FAINTEST_EDGE)
    if not edges.any():
        return 0.0
    flattening = np.quantile(before[edges] / after[edges], 0.9)
    return float(_REBLUR / np.sqrt(max(flattening**2 - 1, 0.01)))


def _slopes(grey: np.ndarray) -> np.ndarray:
    return np.hypot(grey[1:, 1:] - grey[:-1, :-1], grey[1:, :-1] - grey[:-1, 1:])


def near_copies(
    looks: Sequence[Look], checkpoint: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each look that has near-copies among the later ones, with their places. Shapes and colours must both agree."""
    if not looks:
        return
    signs = np.unpackbits(_array([look.shapes for look in looks]), axis=1).astype(np.float32) * 2 - 1
    colours = _array([look.colours for look in looks]).astype(np.float32)
    colours -= colours.mean(1, keepdims=True)
    contrast = np.linalg.norm(colours, axis=1)
    for start in range(0, len(looks), _ROWS_AT_ONCE):
        checkpoint()
        agreement = signs[start : start + _ROWS_AT_ONCE] @ signs[start:].T
        alike = np.triu(agreement >= signs.shape[1] - 2 * _MOST_OTHER_BITS, 1)
        for row in np.flatnonzero(alike.any(1)):
            own, others = start + row, start + np.flatnonzero(alike[row])
            apart = np.linalg.norm(colours[others] - colours[own], axis=1)
            if len(near := others[apart <= _MOST_OTHER_COLOUR * np.maximum(contrast[others], contrast[own])]):
                yield int(own), near


def _array(texts: list[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(texts)), np.uint8).reshape(len(texts), -1)
