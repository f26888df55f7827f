"""Writing frames as a video that players and editors show in the right colours."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..errors import KilnError
from ..files import replacing
from .parameters import MP4_KEY
from .types import Sound

_BT709 = 1
_LIMITED_RANGE = 1
_FULL_RANGE = 2
_SOUND_RATE = 48_000


def write_mp4(path: Path, frames: np.ndarray, fps: int, parameters: str = "", sound: Sound | None = None) -> None:
    """Write uint8 [frames, height, width, 3] as H.264 in BT.709. An odd side grows by a repeat of its edge."""
    with mp4_writer(path, fps, parameters, sound) as video:
        video.add(frames)


class Mp4:
    """A video that is being written. It holds no frame but those that the encoder looks ahead at."""

    def __init__(self, path: Path, container: Any, fps: int, sound: Sound | None) -> None:
        self.frames = 0
        self._path, self._container = path, container
        # With its macroblock tree, x264 writes other pixels from run to run on some processors.
        self._stream = container.add_stream("libx264", rate=fps, options={"crf": "16", "mbtree": "0"})
        self._shape: tuple[int, ...] | None = None
        self._sound = sound
        self._track = container.add_stream("aac", rate=_SOUND_RATE, layout="stereo") if sound else None

    def add(self, frames: np.ndarray) -> None:
        """uint8 [frames, height, width, 3], of one size throughout."""
        given = f"Cannot write {self._path} from {frames.dtype} {list(frames.shape)}"
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
            raise KilnError(f"{given}: give 8-bit RGB frames.")
        height, width = frames.shape[1:3]
        if self._shape is None:
            self._begin(height, width)
        elif self._shape != (height, width):
            raise KilnError(f"{given} after frames of {list(self._shape)}: give frames of one size.")
        padding = ((0, height % 2), (0, width % 2), (0, 0))
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", src_color_range=_FULL_RANGE, dst_color_range=_LIMITED_RANGE
            )
            frame.pts = self.frames
            self._container.mux(self._stream.encode(frame))
            self.frames += 1

    def finish(self) -> None:
        if not self.frames:
            raise KilnError(f"Cannot write {self._path} without frames: give at least one.")
        self._container.mux(self._stream.encode(None))
        if self._sound and self._track:
            samples = np.ascontiguousarray(self._sound.samples, np.float32)
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts, frame.time_base = self._sound.rate, 0, Fraction(1, self._sound.rate)
            self._container.mux([*self._track.encode(frame), *self._track.encode(None)])

    def _begin(self, height: int, width: int) -> None:
        self._shape, stream = (height, width), self._stream
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE


@contextmanager
def mp4_writer(path: Path, fps: int, parameters: str = "", sound: Sound | None = None) -> Iterator[Mp4]:
    """Encodes frames as they are added. The video appears at `path` if the block succeeds."""
    if not 1 <= fps <= 1000:
        raise KilnError(f"Cannot write {path} at {fps} frames a second: choose a rate from 1 to 1000.")
    if "libx264" not in av.codecs_available:
        raise KilnError(f"Cannot write {path}, as this PyAV has no H.264 encoder: install the av package from PyPI.")
    with replacing(path) as partial:
        try:
            with av.open(f"file:{partial.absolute()}", "w", format="mp4", options={"movflags": "+faststart"}) as file:
                if parameters:
                    file.metadata[MP4_KEY] = parameters
                yield (video := Mp4(path, file, fps, sound))
                video.finish()
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error
