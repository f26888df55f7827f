"""Which size a picture is trained at, by the rules of sd-scripts and musubi-tuner."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...media.limits import Unusable
from ...media.types import Size

_ASPECT_TOLERANCE = 0.02


class Placement(NamedTuple):
    bucket: Size
    resized: Size
    """The size before the centre crop."""


@dataclass(frozen=True)
class BucketRule:
    resolution: Size
    step: int = 16
    enabled: bool = True
    no_upscale: bool = False
    sides: tuple[int, int] | None = None
    """The shortest and longest side, which selects sd-scripts' rule. None selects musubi-tuner's."""

    def place(self, size: Size) -> Placement:
        if not self.enabled:
            return Placement(self.resolution, cover(size, self.resolution))
        if self.no_upscale and self.sides:
            resized = size if math.prod(size) <= self._area else self._shrink(size)
            return Placement(self._trim(resized, size), resized)
        if self.no_upscale and math.prod(size) <= self._area:
            bucket = self._trim(size, size)
        elif self.sides and size in self._candidates:
            bucket = size
        else:
            aspect = size[0] / size[1]
            bucket = min(self._candidates, key=lambda other: abs(other[0] / other[1] - aspect))
        return Placement(bucket, cover(size, bucket))

    @property
    def _area(self) -> int:
        return math.prod(self.resolution)

    def _floor(self, length: int) -> int:
        return length // self.step * self.step

    @cached_property
    def _candidates(self) -> list[Size]:
        side = math.isqrt(self._area)
        if self.sides:
            least = max(self.step, self._floor(self.sides[0]))
            most = self._floor(self.sides[1] + self.step - 1)
            pairs = [(w, min(most, self._floor(self._area // w))) for w in range(least, most + 1, self.step)]
            pairs = [pair for pair in pairs if pair[1] >= least] + [(self._floor(side), self._floor(side))]
        else:
            widths = range(max(self.step, self._floor(side // 2)), side + self.step, self.step)
            pairs = [(w, self._floor(self._area // w)) for w in widths]
        return sorted({turned for pair in pairs for turned in (pair, pair[::-1]) if min(pair) > 0})

    def _shrink(self, size: Size) -> Size:
        """The size of about the right area, at the true aspect, that loses least when its sides are trimmed."""
        aspect = size[0] / size[1]
        ideal_width = math.sqrt(self._area * aspect)
        width = self._floor(_nearest(ideal_width))
        height = self._floor(_nearest(self._area / ideal_width))
        height_for_width = self._floor(_nearest(width / aspect))
        width_for_height = self._floor(_nearest(height * aspect))
        width_error = abs(width / height_for_width - aspect) if height_for_width else math.inf
        height_error = abs(width_for_height / height - aspect) if height else math.inf
        if width_error < height_error:
            return width, _nearest(width / aspect)
        return _nearest(height * aspect), height

    def _trim(self, resized: Size, size: Size) -> Size:
        if min(resized) < self.step:
            raise Unusable(f"too small: {size[0]}x{size[1]} leaves a side under {self.step} px without upscaling")
        return self._floor(resized[0]), self._floor(resized[1])


def cover(size: Size, bucket: Size) -> Size:
    """The least size with the aspect of `size` that covers `bucket`."""
    wider = size[0] / size[1] > bucket[0] / bucket[1]
    scale = bucket[1] / size[1] if wider else bucket[0] / size[0]
    return _nearest(size[0] * scale), _nearest(size[1] * scale)


def same_aspect(size: Size, other: Size) -> bool:
    """But for what rounding the sides to a model's steps does."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= _ASPECT_TOLERANCE


def _nearest(value: float) -> int:
    return int(value + 0.5)
