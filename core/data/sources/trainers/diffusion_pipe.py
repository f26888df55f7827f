"""diffusion-pipe's dataset config."""

import math
from typing import Any

from ....errors import KilnError
from ...limits import MAX_REPEATS
from ...notes import Notes
from ..schema import KEYS, Parser, flag, folder_list, number, text
from .concepts import Concept
from .table import Table, several


def recognises(document: Any) -> bool:
    """Its training config too, for the sake of the advice."""
    if not isinstance(document, dict) or "datasets" in document:
        return False
    directories = document.get("directory")
    if isinstance(directories, list):
        return any(isinstance(directory, dict) for directory in directories)
    if isinstance(directories, dict):
        return "path" in directories
    return isinstance(document.get("dataset"), str) and isinstance(document.get("model"), dict)


def concepts(top: Table, notes: Notes) -> list[Concept]:
    directories = top.tables("directory", "directory")
    if not directories:
        named = top.get("dataset", text, "")[:200]
        raise KilnError(f"{top.path} is diffusion-pipe's training config: give the dataset config, {named!r}.")
    return [_concept(directory, top) for directory in directories]


def _concept(directory: Table, top: Table) -> Concept:
    def get(name: str, parse: Parser, default: Any = None) -> Any:
        return directory.get(name, parse, top.get(name, parse, default))

    if not (path := directory.get("path", text)):
        raise KilnError(f"{directory.path} has no path in {directory.label}: name its folder of pictures or clips.")
    settings = {
        "enable_bucket": get("enable_ar_bucket", flag, False),
        "caption_prefix": get("caption_prefix", text, "").strip(),
        "control_path": directory.get("control_path", folder_list, ()),
    }
    if any([get("shuffle_tags", flag), get("cache_shuffle_num", KEYS["keep_tokens"].parse)]):
        separator = get("cache_shuffle_delimiter", KEYS["caption_separator"].parse, ",")
        settings |= {"shuffle_caption": True, "caption_separator": separator.strip() or separator}
    # The bucket of one frame is for pictures, and never takes a clip.
    lengths = tuple(length for length in get("frame_buckets", KEYS["target_frames"].parse, ()) if length > 1)
    if lengths:
        settings |= {"target_frames": lengths, "max_frames": max(lengths), "longest_window": True}
    # A pair is only another way to give an area.
    sides = [math.isqrt(math.prod(size)) for size in get("resolutions", several(KEYS["resolution"].parse), [])]
    return Concept(
        "path",
        path,
        settings,
        [{"resolution": (side, side)} for side in sides],
        repeats=get("num_repeats", number(0, MAX_REPEATS), 1),
        media="both" if lengths or not sides else "pictures",
        mask_folder=directory.get("mask_path", text, ""),
    )
