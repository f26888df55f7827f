"""Which frames of a clip are trained on: the change of frame rate, then the windows."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...media.types import MICROSECONDS
from ...settings.dataset import MediaSpec


@dataclass(frozen=True)
class WindowRule:
    spec: MediaSpec
    lengths: tuple[int, ...] = (1,)
    extraction: str = "head"
    stride: int = 1
    sample: int = 1
    max_frames: int = 129

    @property
    def needed(self) -> int:
        """The fewest frames that give a window."""
        return 1 if self.extraction == "full" else self.trim(min(self.lengths))

    @property
    def longest(self) -> int:
        return self.trim(self.max_frames if self.extraction == "full" else max(self.lengths))

    @property
    def head_only(self) -> bool:
        return self.extraction == "head" or (self.extraction == "uniform" and self.sample == 1)

    def trim(self, length: int) -> int:
        return self.spec.frames_within(length)

    def windows(self, available: int) -> list[tuple[int, int]]:
        """Start and length of each distinct window, by length and then start."""
        if self.extraction == "full":
            return [(0, self.trim(min(available, self.max_frames)))] if available else []
        lengths = sorted({self.trim(length) for length in self.lengths})
        return [(start, n) for n in lengths if n <= available for start in self._starts(available - n, n)]

    def _starts(self, last: int, length: int) -> Sequence[int]:
        if self.extraction == "chunk":
            return range(0, last + 1, length)
        if self.extraction == "slide":
            return range(0, last + 1, self.stride)
        if self.extraction == "uniform":
            return sorted({int(start) for start in np.linspace(0, last, self.sample)})
        return [0]


def resample(times: Sequence[int], fps: int) -> tuple[int, ...]:
    """The source frame for each frame at `fps`. `times` are the frames' starts and the last one's end, from 0.

    A frame is never shown more than half a tick early, so a pause in a variable-rate clip stays a pause.
    """
    tick = MICROSECONDS / fps
    found = len(times) - 1
    timeline = []
    for index in range(max(1, round(times[-1] / tick))):
        now = index * tick
        shown = bisect_right(times, now, hi=found) - 1
        if shown + 1 < found and times[shown + 1] - now < min(now - times[shown], tick / 2):
            shown += 1
        timeline.append(shown)
    return tuple(timeline)


def drop_frames(found: int, source_fps: float, fps: float, stop: int | None = None) -> tuple[int, ...]:
    """The frames that musubi-tuner keeps. Its counter's rounding errors decide some, so there is no closed form."""
    kept = []
    counter, last = 0.0, -1
    for index in range(found):
        if stop is not None and counter >= stop:
            break
        if int(counter) > last:
            kept.append(index)
            last = int(counter)
        counter += fps / source_fps
    return tuple(kept)


def frames_covered(windows: Sequence[tuple[int, int]]) -> int:
    covered = reached = 0
    for start, length in sorted(windows):
        covered += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return covered
