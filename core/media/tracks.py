"""Decoding a stretch of a clip's sound track."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import av
import numpy as np

from . import clips
from .limits import Unusable

_SEEK_MARGIN = 5.0
"""Seconds. Seeking is inexact, and decoders need a run-up."""
_JITTER = 0.005
"""Seconds by which timestamps may be off, as containers round them. More is a gap or an overlap."""


def read_track(path: Path, begin: float, length: int, rate: int) -> np.ndarray | None:
    """float32 [2, length] from the second `begin` of the file's clock. Zero where the track has a gap or ends.

    None if the file has no track.
    """
    samples = np.zeros((2, length), np.float32)
    with clips.opened(path) as (container, _):
        if not container.streams.audio:
            return None
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            raise Unusable("unsupported format: PyAV has no decoder for its sound")
        if begin - (container.start_time or 0) / av.time_base > 2 * _SEEK_MARGIN:
            container.seek(int((begin - _SEEK_MARGIN) * av.time_base))
        place = None
        for frame in _resampled(container.decode(stream), rate):
            stamped = round(((frame.time or 0) - begin) * rate)
            if place is None or (frame.pts is not None and abs(stamped - place) > _JITTER * rate):
                place = stamped
            if place >= length:
                break
            part = frame.to_ndarray()[:, max(0, -place) : length - place]
            samples[:, max(0, place) :][:, : part.shape[1]] = part
            place += frame.samples
    return samples


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    resampler = av.AudioResampler("fltp", "stereo", rate)
    for frame in chain(frames, [None]):
        yield from resampler.resample(frame)
