"""What a captioner is shown of a file, decoded as training decodes it."""

import math
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ..media import clips, pictures
from ..media.probe import Probe
from ..settings.caption import CaptionSettings


def shown_frames(path: Path, probe: Probe, settings: CaptionSettings) -> Iterator[Image.Image]:
    """The picture, or the middle frame of each equal part of a clip. Raises `Unusable` or `OSError`."""
    length = max(1, len(probe.times) - 1)
    count = min(settings.clip_frames, length)
    side = settings.picture_size / (2 if count > 1 else 1)
    scale = min(1, side / math.sqrt(probe.width * probe.height))
    size = max(1, round(probe.width * scale)), max(1, round(probe.height * scale))
    for frame in _decoded(path, [(2 * part + 1) * length // (2 * count) for part in range(count)]):
        yield pictures.flatten(frame).resize(size, Image.Resampling.LANCZOS)


def _decoded(path: Path, wanted: list[int]) -> Iterator[Image.Image]:
    try:
        with pictures.opened(path) as picture:
            yield from map(picture.frame, wanted)
    except pictures.NotAPicture:
        yield from clips.read_frames(path, wanted, None)
