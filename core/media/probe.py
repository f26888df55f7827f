"""Finding out what a media file holds, by hashing it and decoding all of it."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from ..held import patiently
from . import clips, pictures
from .limits import MAX_CLIP_BYTES, MAX_CLIP_FRAMES, MAX_PICTURE_BYTES, Unusable, check_bytes
from .types import CLIP_SUFFIXES, MICROSECONDS, suffix_of

_LARGE_PICTURE = 32_000_000
# FFmpeg would open a HEIC or AVIF still as a clip, and show one tile of it.
_NEEDS_PLUG_IN = re.compile(rb"....ftyp(hei[cx]|mif1|avi[fs])|\xff\x0a|....JXL ", re.DOTALL)
_CLIP_SIGNATURE = re.compile(rb"....(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV", re.DOTALL)
_PICTURE_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL)

NO_CLIPS = "a clip: only pictures are trained on here"


class Probe(NamedTuple):
    """Made of plain values, so that it survives being remembered as JSON."""

    digest: str
    width: int
    height: int
    transparent: bool = False
    remarks: Sequence[str] = ()
    times: Sequence[int] = ()
    """As in `clips.Survey`. Empty for a still."""
    keyframes: Sequence[Sequence[int]] = ()
    mark: str = ""
    """What Framekiln wrote this as, if it did."""


class Prober:
    """Probes files from several threads. Without `motion`, an animation is its first frame and a clip is refused."""

    def __init__(self, motion: bool) -> None:
        self._motion = motion
        self._one_large_picture = threading.Lock()

    def __call__(self, path: str, checkpoint: Callable[[], None]) -> Probe:
        with open(path, "rb") as file:
            head = file.read(16)
        if not head:
            raise Unusable("empty file: it has 0 bytes")
        picture = _PICTURE_SIGNATURE.match(head) or _NEEDS_PLUG_IN.match(head)
        clip = not picture and (suffix_of(path) in CLIP_SUFFIXES or _CLIP_SIGNATURE.match(head))
        check_bytes(os.path.getsize(path), MAX_CLIP_BYTES if clip else MAX_PICTURE_BYTES)
        try:
            return self._picture(path, checkpoint)
        except pictures.NotAPicture as error:
            if _NEEDS_PLUG_IN.match(head):
                raise Unusable("unsupported format: Pillow cannot open this HEIC, AVIF or JPEG XL file") from error
            if _PICTURE_SIGNATURE.match(head):
                raise Unusable("damaged or cut off: its header is incomplete") from error
            if not clip:
                raise
        if not self._motion:
            raise Unusable(NO_CLIPS)
        size, times, keyframes, remarks = clips.survey(path, checkpoint)
        return Probe(digest_of(path, checkpoint), *size, False, remarks, times, keyframes)

    def _picture(self, path: str, checkpoint: Callable[[], None]) -> Probe:
        with (
            pictures.opened(path) as picture,
            self._one_large_picture if picture.pixels > _LARGE_PICTURE else nullcontext(),
        ):
            checkpoint()
            animated = picture.animated
            first = picture.frame()
            transparent = first.mode == "RGBA" and any(first.getchannel("A").histogram()[:255])
            times = _frame_times(picture, checkpoint) if animated and self._motion else []
            if transparent and not times and first.getbbox() is None:
                raise Unusable("blank: every pixel is transparent")
            if animated and not times:
                picture.remarks.add("Animation, of which only the first frame is used")
            digest = digest_of(path, checkpoint)
            return Probe(digest, *first.size, transparent, sorted(picture.remarks), times, mark=picture.mark)


def _frame_times(picture: pictures.Picture, checkpoint: Callable[[], None]) -> list[int]:
    count = picture.frame_count
    if count > MAX_CLIP_FRAMES:
        raise clips.too_long()
    times = [0]
    for index in range(count):
        checkpoint()
        picture.frame(index)
        times.append(times[-1] + round(picture.milliseconds * MICROSECONDS / 1000))
    return times


def digest_of(path: str | Path, checkpoint: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    with patiently(lambda: Path(path).open("rb")) as file:
        while block := file.read(1 << 18):
            checkpoint()
            digest.update(block)
    return digest.hexdigest()
