"""Writing frames as a video that players and editors show in the right colours."""

from pathlib import Path

import av
import numpy as np

from ..errors import KilnError
from ..files import replacing

_BT709 = 1
_LIMITED_RANGE = 1
_FULL_RANGE = 2


def write_mp4(path: Path, frames: np.ndarray, fps: int) -> None:
    """Write uint8 [frames, height, width, 3] as H.264 in BT.709. An odd side grows by a repeat of its edge."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise KilnError(f"Cannot write {path} from {frames.dtype} {list(frames.shape)}: give 8-bit RGB frames.")
    if not 1 <= fps <= 1000:
        raise KilnError(f"Cannot write {path} at {fps} frames a second: choose a rate from 1 to 1000.")
    if "libx264" not in av.codecs_available:
        raise KilnError(f"Cannot write {path}, as this PyAV has no H.264 encoder: install the av package from PyPI.")
    with replacing(path) as partial:
        try:
            _encode(partial, frames, fps)
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error


def _encode(path: Path, frames: np.ndarray, fps: int) -> None:
    height, width = frames.shape[1:3]
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    with av.open(f"file:{path.absolute()}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "16"})
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", src_color_range=_FULL_RANGE, dst_color_range=_LIMITED_RANGE
            )
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
