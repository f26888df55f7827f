"""Merging a subset's own settings, the user's options and the model's needs into the rules that make items."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...errors import KilnError
from ...report import printable
from ...settings.dataset import DatasetOptions, MediaSpec
from ..limits import MAX_VARIANTS, MAX_WINDOW_FRAMES
from ..notes import Notes
from ..sources.schema import DEFAULTS, KEYS, side_list, whole
from ..sources.subsets import Subset
from .buckets import BucketRule
from .captions import CaptionRule, mentions, unescaped
from .frames import WindowRule
from .references import ReferenceRule

_OPTION_KEYS = {
    "resolution": "resolution",
    "batch_size": "batch_size",
    "frame_extraction": "frame_extraction",
    "frame_stride": "frame_stride",
    "frame_sample": "frame_sample",
    "shuffle_tags": "shuffle_caption",
    "keep_tags": "keep_tokens",
    "tag_dropout": "caption_tag_dropout_rate",
    "flip": "flip_aug",
    "alpha_mask": "alpha_mask",
    "validation_split": "validation_split",
    "seed": "validation_seed",
}
_OTHER_OPTIONS = {
    "frames": whole(1, MAX_WINDOW_FRAMES),
    "caption_variants": whole(1, MAX_VARIANTS),
    "trigger_word": KEYS["caption_prefix"].parse,
    "class_word": KEYS["caption_prefix"].parse,
    "reference_folders": KEYS["control_directory"].parse,
    "resolutions": side_list,
}
_MUSUBI_RESOLUTION = (960, 544)


@dataclass(frozen=True)
class Rules:
    settings: Mapping[str, Any]
    """A value for every config key."""
    buckets: BucketRule
    captions: CaptionRule
    windows: WindowRule | None
    """None where clips are not trained on."""
    references: ReferenceRule


def option_settings(options: DatasetOptions) -> dict[str, Any]:
    """The user's options, checked, under the names that configs use."""
    settings = {}
    for name, parse in ({name: KEYS[key].parse for name, key in _OPTION_KEYS.items()} | _OTHER_OPTIONS).items():
        value = getattr(options, name)
        if value is None:
            continue
        try:
            parsed = parse(value)
        except ValueError as error:
            raise KilnError(
                f"Cannot use {name} = {reprlib.repr(value)} for {options.source}: make it {error}."
            ) from None
        if name in _OPTION_KEYS:
            settings[_OPTION_KEYS[name]] = parsed
        elif name == "frames":
            settings |= {"target_frames": (parsed,), "max_frames": parsed}
        elif name == "resolutions" and parsed and options.resolution not in (None, *parsed):
            raise KilnError(
                f"resolution = {options.resolution} for {options.source} is not among the resolutions "
                f"{', '.join(map(str, sorted(parsed)))}: add it to them, or leave resolution unset."
            )
    return settings


def rules_for(subset: Subset, options: DatasetOptions, spec: MediaSpec, notes: Notes) -> list[Rules]:
    """For each resolution at which the subset is trained on. Two that round to one size count once."""
    sides = side_list(options.resolutions)
    if sides and "resolution" in subset.settings:
        notes.warn("The config's own resolution is used instead of resolutions: remove it there to change that.")
    each = [_rules(subset, replace(options, resolution=side), spec, notes) for side in sides]
    return list({rules.buckets: rules for rules in each}.values()) or [_rules(subset, options, spec, notes)]


def _rules(subset: Subset, options: DatasetOptions, spec: MediaSpec, notes: Notes) -> Rules:
    given = option_settings(options) | dict(subset.settings)
    if subset.dialect == "musubi":
        fallback: dict[str, Any] = {"resolution": _MUSUBI_RESOLUTION}
    else:
        fallback = {"resolution": (spec.resolution,) * 2, "target_frames": (spec.frames,), "max_frames": spec.frames}
    settings = DEFAULTS | fallback | given

    windows = None
    if spec.video and subset.media != "pictures":
        windows = _window_rule(settings, spec, notes)
        if subset.dialect == "musubi" and "target_frames" not in given and windows.extraction != "full":
            notes.name("No target_frames, so single frames are trained on, as in musubi-tuner", subset.name)
    buckets = _bucket_rule(subset, settings, spec, options, notes)
    return Rules(
        settings, buckets, _caption_rule(settings, options, notes), windows, _reference_rule(settings, spec, options)
    )


def _reference_rule(settings: Mapping[str, Any], spec: MediaSpec, options: DatasetOptions) -> ReferenceRule:
    resolution = settings["control_resolution"]
    if spec.references and resolution and min(resolution) < spec.size_step:
        raise KilnError(f"control_resolution in {options.source} is under the step of {spec.size_step}: raise it.")
    return ReferenceRule(spec.references, spec.size_step, resolution, settings["no_resize_control"])


def _caption_rule(settings: Mapping[str, Any], options: DatasetOptions, notes: Notes) -> CaptionRule:
    trigger = _word("trigger word", options.trigger_word, settings["trigger_word"], notes)
    class_word = _word("class word", options.class_word, settings["class_word"], notes)
    if trigger and mentions(trigger, class_word):
        raise KilnError(
            f"The class word {class_word[:60]!r} for {options.source} holds the trigger word, so the LoRA would be "
            "kept from learning it: give the kind of thing alone, such as dog."
        )
    return CaptionRule(
        # Regularisation pictures show the class without the concept.
        trigger="" if settings["is_reg"] else trigger,
        class_word="" if settings["is_reg"] else class_word,
        prefix=settings["caption_prefix"] or "",
        suffix=settings["caption_suffix"] or "",
        shuffle=settings["shuffle_caption"],
        keep=settings["keep_tokens"],
        tag_dropout=settings["caption_tag_dropout_rate"],
        wildcards=settings["enable_wildcard"],
        separator=settings["caption_separator"] or ",",
        keep_separator=settings["keep_tokens_separator"],
        secondary_separator=settings["secondary_separator"] or "",
        variants=options.caption_variants,
        seed=options.seed,
    )


def _word(what: str, option: str, config: str, notes: Notes) -> str:
    asked, own = (unescaped(printable(word)).strip().strip(",").strip() for word in (option, config))
    if own and asked and own != asked:
        notes.warn(f"The config's {what} {own!r} is used instead of {asked!r}: remove it there to change that.")
    return own or asked


def _window_rule(settings: Mapping[str, Any], spec: MediaSpec, notes: Notes) -> WindowRule:
    rule = WindowRule(
        spec,
        lengths=settings["target_frames"],
        extraction=settings["frame_extraction"],
        stride=settings["frame_stride"],
        sample=settings["frame_sample"],
        max_frames=settings["max_frames"],
    )
    for length in rule.lengths:
        if rule.extraction != "full" and rule.trim(length) != length:
            notes.warn(f"{length} frames become {rule.trim(length)}: the model takes {spec.frame_rule}.")
    return rule


def _bucket_rule(
    subset: Subset, settings: Mapping[str, Any], spec: MediaSpec, options: DatasetOptions, notes: Notes
) -> BucketRule:
    width, height = resolution = settings["resolution"]
    # musubi-tuner puts clips in buckets whatever its config says.
    always = (subset.dialect == "plain" and subset.settings.get("enable_bucket", True)) or subset.media == "clips"
    enabled = always or settings["enable_bucket"]
    no_upscale = settings["bucket_no_upscale"] and not always
    if subset.media == "clips" and (settings["bucket_no_upscale"] or subset.settings.get("enable_bucket") is False):
        notes.warn("enable_bucket and bucket_no_upscale are ignored for clips, as in musubi-tuner.")
    if not enabled and no_upscale:
        notes.warn("bucket_no_upscale is ignored without enable_bucket = true.")

    step = spec.size_step
    if enabled and subset.dialect == "sd":
        step = math.lcm(step, settings["bucket_reso_steps"])
        if step != settings["bucket_reso_steps"]:
            notes.warn(f"bucket_reso_steps becomes {step}: the model takes sides in steps of {spec.size_step}.")
    if min(resolution) < step:
        raise KilnError(f"The resolution {width}x{height} for {options.source} is under the step of {step}: raise it.")
    if not enabled or subset.dialect == "plain":
        resolution = (width // step * step, height // step * step)
        if resolution != (width, height):
            notes.warn(
                f"The resolution {width}x{height} becomes {resolution[0]}x{resolution[1]}: "
                f"the model takes sides in steps of {step}."
            )
    sides = None
    if subset.dialect == "sd":
        sides = (settings["min_bucket_reso"], settings["max_bucket_reso"])
        if enabled and not no_upscale:
            sides = _usable_sides(sides, resolution, notes)
    return BucketRule(resolution, step, enabled, no_upscale, sides)


def _usable_sides(sides: tuple[int, int], resolution: tuple[int, int], notes: Notes) -> tuple[int, int]:
    least, most = sides
    shown = f"the resolution {resolution[0]}x{resolution[1]}"
    if least > min(resolution):
        least = min(resolution) // 2
        notes.warn(f"min_bucket_reso = {sides[0]} is above {shown}, so {least} is used.")
    if most < max(resolution):
        most = max(resolution) * 2
        notes.warn(f"max_bucket_reso = {sides[1]} is below {shown}, so {most} is used.")
    elif most * most == math.prod(resolution) and least < most:
        notes.warn(f"max_bucket_reso = {most} shrinks every picture that is not square at {shown}: raise it.")
    return least, most
