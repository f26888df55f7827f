"""The keys of sd-scripts' and musubi-tuner's dataset configs: their values, defaults, and which have no effect."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ...media.limits import MAX_CLIP_FRAMES
from ...media.types import Size
from ...report import printable
from ...settings.dataset import FRAME_EXTRACTIONS
from ..limits import (
    MAX_BATCH_SIZE,
    MAX_CAPTION_BYTES,
    MAX_REFERENCES,
    MAX_REPEATS,
    MAX_RESOLUTION,
    MAX_RESOLUTIONS,
    MAX_WINDOW_FRAMES,
    MIN_SIDE,
)

Parser = Callable[[Any], Any]
"""Returns the value in its usual form, or raises a ValueError that says what it must be."""

INTERPOLATIONS = ("lanczos", "nearest", "bilinear", "linear", "bicubic", "cubic", "area", "box")
_MAX_LENGTHS = 64


class Key(NamedTuple):
    parse: Parser
    default: Any = None
    ignored: str = ""
    """Why any value but the default has no effect."""


def whole(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise ValueError(f"a whole number from {least:,} to {most:,}{_unquote(value)}")
        return int(value)

    return parse


def number(least: float, most: float) -> Parser:
    def parse(value: Any) -> float:
        if type(value) not in (int, float) or not least <= value <= most:
            raise ValueError(f"a number from {least:g} to {most:g}{_unquote(value)}")
        return float(value)

    return parse


def _unquote(value: Any) -> str:
    return ", without quotes" if isinstance(value, str) else ""


def one_of(names: tuple[str, ...]) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return value.strip().lower()

    return parse


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_CAPTION_BYTES:
        raise ValueError(f"text in quotes, of at most {MAX_CAPTION_BYTES:,} characters")
    return printable(value)


def _separator(value: Any) -> str:
    if len(text(value)) > 16:
        raise ValueError("text of at most 16 characters")
    return text(value)


def _suffix(value: Any) -> str:
    suffix = text(value).strip()
    if re.search(r"[/\\\x00-\x1f]", suffix):
        raise ValueError('a file extension such as ".txt"')
    return suffix if "." in suffix or not suffix else f".{suffix}"


def _size(value: Any) -> Size:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*([,x]\s*[0-9]{1,9}\s*)?", value):
        value = [int(side) for side in re.split("[,x]", value)]
    sides = value if isinstance(value, list) else [value]
    try:
        width, height = map(whole(1, MAX_RESOLUTION), sides * 2 if len(sides) == 1 else sides)
    except ValueError:
        several = " (for several, leave it out and use the setting resolutions)" if len(sides) > 2 else ""
        raise ValueError(f"a whole number from 1 to {MAX_RESOLUTION:,}, or [width, height]{several}") from None
    return width, height


def side_list(value: Any) -> list[int]:
    """Text such as "512, 768", or a list pasted from a config. Largest first, whatever the order."""
    words = re.findall(r"[^\s,;\[\]\uff0c\u3001]+", text(value))
    if len(words) > MAX_RESOLUTIONS or not all(
        word.isdecimal() and len(word) < 10 and MIN_SIDE <= int(word) <= MAX_RESOLUTION for word in words
    ):
        raise ValueError(
            f"up to {MAX_RESOLUTIONS} whole numbers from {MIN_SIDE} to {MAX_RESOLUTION}, such as 512, 768, 1024"
        )
    return sorted(set(map(int, words)), reverse=True)


def folder_list(value: Any) -> tuple[str, ...]:
    """One path, or a list."""
    paths = value if isinstance(value, list) else [value]
    if len(paths) > MAX_REFERENCES:
        raise ValueError(f"a list of at most {MAX_REFERENCES} folders")
    return tuple(text(path) for path in paths if path not in (None, ""))


def _area(value: Any) -> int:
    return 0 if value in (0, [0, 0]) else math.prod(_size(value))


def _lengths(value: Any) -> tuple[int, ...]:
    lengths = value if isinstance(value, list) else [value]
    if not 0 < len(lengths) <= _MAX_LENGTHS:
        raise ValueError(f"a list of 1 to {_MAX_LENGTHS} frame counts")
    return tuple(map(whole(1, MAX_WINDOW_FRAMES), lengths))


def _ignored(default: Any, reason: str) -> Key:
    return Key(lambda value: value, default, reason)


_RATE = number(0, 1)
_COUNT = whole(0, 1_000_000)
_CACHED_PIXELS = "latents are cached, so pixels cannot change from step to step"
_CACHED_TEXT = "text is cached, so captions cannot grow during training"
_OTHER_MODELS = "it is for other models"

PRESERVATION_ADVICE = "give a trigger word and a class_word for output preservation"

SD_SOURCES = ("image_dir", "metadata_file")
MUSUBI_SOURCES = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")

KEYS: dict[str, Key] = {
    **dict.fromkeys((*SD_SOURCES, *MUSUBI_SOURCES, "conditioning_data_dir", "cache_directory"), Key(text)),
    "control_directory": Key(text),
    "control_resolution": Key(_size),
    "no_resize_control": Key(flag, False),
    "resolution": Key(_size),
    "batch_size": Key(whole(1, MAX_BATCH_SIZE), 1),
    "num_repeats": Key(whole(0, MAX_REPEATS), 1),
    "enable_bucket": Key(flag, False),
    "bucket_no_upscale": Key(flag, False),
    "min_bucket_reso": Key(whole(1, MAX_RESOLUTION), 256),
    "max_bucket_reso": Key(whole(1, 2 * MAX_RESOLUTION), 1024),
    "bucket_reso_steps": Key(whole(1, 1024), 64),
    "skip_image_resolution": Key(_area, 0),
    "resize_interpolation": Key(one_of(INTERPOLATIONS)),
    "flip_aug": Key(flag, False),
    "alpha_mask": Key(flag, False),
    "is_reg": Key(flag, False),
    "prior_loss_weight": Key(number(0, 1000), 1.0),
    "validation_split": Key(_RATE, 0.0),
    "validation_seed": Key(whole(-(2**63), 2**64)),
    "caption_extension": Key(_suffix),
    "class_tokens": Key(text),
    "caption_prefix": Key(text),
    "caption_suffix": Key(text),
    "caption_separator": Key(_separator, ","),
    "keep_tokens_separator": Key(_separator, ""),
    "secondary_separator": Key(_separator),
    "shuffle_caption": Key(flag, False),
    "keep_tokens": Key(_COUNT, 0),
    "enable_wildcard": Key(flag, False),
    "caption_tag_dropout_rate": Key(_RATE, 0.0),
    "caption_dropout_rate": Key(_RATE, 0.0),
    "caption_dropout_every_n_epochs": Key(_COUNT, 0),
    "target_frames": Key(_lengths, (1,)),
    "frame_extraction": Key(one_of(FRAME_EXTRACTIONS), "head"),
    "frame_stride": Key(whole(1, MAX_CLIP_FRAMES), 1),
    "frame_sample": Key(whole(1, MAX_WINDOW_FRAMES), 1),
    "max_frames": Key(whole(1, MAX_WINDOW_FRAMES), 129),
    "source_fps": Key(number(0.01, 10_000)),
    "color_aug": _ignored(False, _CACHED_PIXELS),
    "random_crop": _ignored(False, _CACHED_PIXELS),
    "face_crop_aug_range": _ignored(None, _CACHED_PIXELS),
    "token_warmup_min": _ignored(1, _CACHED_TEXT),
    "token_warmup_step": _ignored(0, _CACHED_TEXT),
    "network_multiplier": _ignored(1.0, "the LoRA is trained at strength 1"),
    "cache_info": _ignored(False, "sizes and captions are remembered in the cache folder"),
    "custom_attributes": _ignored(None, "it is for other training scripts"),
    "multiple_target": _ignored(False, _OTHER_MODELS),
}
_OTHER_MODEL_KEY = _ignored(None, _OTHER_MODELS)
FORMER_NAMES = {
    "flux_kontext_no_resize_control": "no_resize_control",
    "qwen_image_edit_no_resize_control": "no_resize_control",
    "qwen_image_edit_control_resolution": "control_resolution",
}

# Settings that only other trainers' configs give.
_TRANSLATED = {"trigger_word": "", "class_word": "", "default_caption": "", "loss_weight": 1.0, "longest_window": False}

DEFAULTS = {name: key.default for name, key in KEYS.items()} | _TRANSLATED


def key_named(name: str) -> Key | None:
    name = FORMER_NAMES.get(name, name)
    return _OTHER_MODEL_KEY if name.startswith(("fp_", "flux_kontext_", "qwen_image_edit_")) else KEYS.get(name)
