"""The size at which the model is given a reference."""

from dataclasses import dataclass
from functools import lru_cache

from ...media.types import Size
from ..limits import MAX_RESOLUTION
from .buckets import BucketRule, Placement, same_aspect


@dataclass(frozen=True)
class ReferenceRule:
    most: int = 0
    """Of one item."""
    step: int = 16
    resolution: Size | None = None
    """musubi-tuner's `control_resolution`."""
    keep_size: bool = False
    """Its `no_resize_control`, which makes `resolution` a cap."""

    def place(self, size: Size, target: Size, placement: Placement) -> Placement:
        """With the target's aspect it gets the target's crop, so that the two stay aligned."""
        if self.resolution or self.keep_size:
            return _buckets(self.resolution or (MAX_RESOLUTION,) * 2, self.step, self.keep_size).place(size)
        if same_aspect(size, target):
            return placement
        return _buckets(placement.bucket, self.step, False).place(size)


@lru_cache(maxsize=1024)
def _buckets(resolution: Size, step: int, no_upscale: bool) -> BucketRule:
    """A rule works out its buckets once."""
    return BucketRule(resolution, step, no_upscale=no_upscale)
