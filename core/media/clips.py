"""Decoding video files one frame at a time, to what a player shows."""

import os
import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from ..held import patiently
from .limits import MAX_CLIP_FRAMES, Unusable
from .pictures import check_area
from .types import MICROSECONDS, Size

# Self-contained formats only: a playlist named .mp4 would make FFmpeg open other files or addresses.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,m4v,h264,hevc,ogg,ivf,mxf,yuv4mpegpipe",
    "protocol_whitelist": "file",
}
_HDR_TRANSFERS = (16, 18)
_UNSPECIFIED_MATRIX = 2
_MATRICES = {
    1: Colorspace.ITU709,
    4: Colorspace.FCC,
    5: Colorspace.ITU601,
    6: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
}
_DECODER_THREADS = 2
# FFmpeg's fast conversion is a level or two dark and repeats chroma samples. Older PyAV offers no other.
_CONVERSION = (
    Interpolation.BILINEAR | Interpolation["ACCURATE_RND"] | Interpolation["FULL_CHR_H_INT"]
    if "ACCURATE_RND" in Interpolation.__members__
    else Interpolation.BILINEAR
)


class Survey(NamedTuple):
    size: Size
    times: list[int]
    """Each frame's start and the last one's end, in microseconds from the first."""
    keyframes: list[tuple[int, int]]
    """Frame numbers and timestamps from which decoding can start."""
    remarks: list[str]


def survey(path: str, checkpoint: Callable[[], None]) -> Survey:
    """Decode the whole clip, since headers misstate counts and lengths. `checkpoint` may raise to stop."""
    with opened(path) as (container, stream):
        frames = _decode(container, stream)
        first = last = _first(frames)
        turns = _turns(first)
        stamps: list[int | None] = []
        keys = []
        for last in chain([first], frames):
            checkpoint()
            if last.key_frame:
                keys.append(len(stamps))
            stamps.append(last.pts)
            if len(stamps) > MAX_CLIP_FRAMES:
                raise too_long()

        remarks = []
        unit = float(stream.time_base or 0) * MICROSECONDS
        nominal = MICROSECONDS / float(stream.guessed_rate or stream.average_rate or 25)
        known = [stamp for stamp in stamps if stamp is not None]
        if unit and len(known) == len(stamps) and all(a < b for a, b in pairwise(known)):
            times = [round((stamp - known[0]) * unit) for stamp in known]
            gap = times[-1] - times[-2] if len(times) > 1 else nominal
            times.append(times[-1] + round((last.duration or 0) * unit or gap))
            keyframes = [(index, known[index]) for index in keys if index]
        else:
            times, keyframes = [round(index * nominal) for index in range(len(stamps) + 1)], []
            remarks.append("Timestamps missing or out of order, so the frames are taken as evenly spaced")
        if times[-1] < 0.9 * _declared_length(container, stream) - 2 * nominal:
            remarks.append("Clip ends before its header says, so it may be cut off")
        if getattr(first, "color_trc", stream.codec_context.color_trc) in _HDR_TRANSFERS:
            remarks.append("HDR clip, which will look washed out unless it is converted to SDR first")

        width = round(first.width * (stream.sample_aspect_ratio or 1))
        size = (first.height, width) if Image.Transpose.TRANSPOSE in turns else (width, first.height)
        return Survey(size, times, keyframes, remarks)


def read_frames(path: Path, wanted: list[int], keyframe: tuple[int, int] | None) -> Generator[Image.Image, None, None]:
    """The frames with the ascending numbers `wanted`, upright but with their stored pixel aspect."""
    with opened(path) as (container, stream):
        frames = _decode(container, stream)
        first = _first(frames)
        turns = _turns(first)
        numbered: Iterator[tuple[int, av.VideoFrame]] = enumerate(chain([first], frames))
        if keyframe and keyframe[0] <= wanted[0]:
            numbered = _from_keyframe(path, *keyframe)
        remaining, converter = set(wanted), VideoReformatter()
        for index, frame in numbered:
            if index in remaining:
                yield _to_image(frame, turns, converter)
            if index >= wanted[-1]:
                return
        raise Unusable("damaged or cut off: the clip ends early")


def clock(path: Path) -> tuple[float, float]:
    """The first frame's time in seconds, and the frames a second."""
    with opened(path) as (container, stream):
        return _first(_decode(container, stream)).time or 0.0, float(stream.average_rate or stream.guessed_rate or 25)


def too_long() -> Unusable:
    return Unusable(f"too long: over {MAX_CLIP_FRAMES:,} frames")


def _from_keyframe(path: Path, number: int, stamp: int) -> Iterator[tuple[int, av.VideoFrame]]:
    """Numbered frames from a keyframe on, or from the start in a container that cannot seek to it."""
    with opened(path) as (container, stream):
        try:
            container.seek(stamp, stream=stream)
            frames = container.decode(stream)
            landed = next((frame for frame in frames if frame.pts is None or frame.pts >= stamp), None)
        except av.FFmpegError:
            landed = None
        if landed is not None and landed.pts == stamp and landed.key_frame:
            yield from enumerate(chain([landed], frames), number)
            return
    with opened(path) as (container, stream):
        yield from enumerate(_decode(container, stream))


@contextmanager
def opened(path: str | Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        url = f"file:{os.path.abspath(path)}"
        opening = partial(av.open, url, "r", container_options=dict(_OPEN_OPTIONS), metadata_errors="replace")
        with patiently(opening) as container:
            cover_art = av.stream.Disposition.attached_pic
            stream = next((each for each in container.streams.video if not each.disposition & cover_art), None)
            if stream is None:
                raise Unusable("no video stream: the file holds only sound or other data")
            if stream.codec_context is None:
                raise Unusable("unsupported format: PyAV has no decoder for its codec")
            check_area(stream.codec_context.width, stream.codec_context.height)
            # Frame threading would swallow the errors of damaged packets.
            stream.codec_context.thread_type = "SLICE"
            stream.codec_context.thread_count = _DECODER_THREADS
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError | MemoryError):
            raise OSError(error.errno, error.strerror) from error
        raise Unusable(f"damaged or cut off: it does not decode as a clip ({error.strerror})") from error


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise Unusable("damaged or cut off: a frame's data is incomplete")
        yield from stream.decode(packet)


def _first(frames: Iterator[av.VideoFrame]) -> av.VideoFrame:
    for frame in frames:
        return frame
    raise Unusable("damaged or cut off: no frame decodes")


def _declared_length(container: InputContainer, stream: av.VideoStream) -> float:
    """In microseconds, or 0. The container's own length says nothing if sound may outlast the picture."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base) * MICROSECONDS
    return (container.duration or 0) if len(container.streams) == 1 else 0


def _turns(frame: av.VideoFrame) -> list[Image.Transpose]:
    """What the display matrix asks for, mirroring included."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    swap = abs(b) > abs(a)
    needed = {
        Image.Transpose.TRANSPOSE: swap,
        Image.Transpose.FLIP_LEFT_RIGHT: (c if swap else a) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (b if swap else d) < 0,
    }
    return [turn for turn, applies in needed.items() if applies]


def _matrix(frame: av.VideoFrame) -> Colorspace | None:
    """None leaves it to the frame's tag. Players read untagged HD video as BT.709, where FFmpeg assumes BT.601."""
    if frame.colorspace == _UNSPECIFIED_MATRIX:
        return Colorspace.ITU709 if frame.width >= 1280 or frame.height > 576 else Colorspace.ITU601
    return _MATRICES.get(frame.colorspace)


def _to_image(frame: av.VideoFrame, turns: list[Image.Transpose], converter: VideoReformatter) -> Image.Image:
    has_alpha = any(component.is_alpha for component in frame.format.components)
    converted = converter.reformat(
        frame,
        interpolation=_CONVERSION,
        format="rgba" if has_alpha else "rgb24",
        # PyAV 16 applies a colour matrix only if the two sides differ. For RGB output the second has no effect.
        src_colorspace=_matrix(frame),
        dst_colorspace=Colorspace.DEFAULT,
        src_color_range=frame.color_range,
    )
    image = Image.fromarray(converted.to_ndarray())
    for turn in turns:
        image = image.transpose(turn)
    return image
