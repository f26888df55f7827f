"""Turning a subset's files into items: a caption, a bucket, and for clips the windows."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...media.clips import too_long
from ...media.limits import MAX_CLIP_FRAMES, Unusable
from ...media.probe import NO_CLIPS, Probe
from ...media.types import MICROSECONDS, Size, suffix_of
from ...report import printable
from ..limits import MAX_CAPTION_BYTES, MAX_VARIANTS, MAX_WINDOW_PIXELS, MIN_SIDE
from ..notes import Notes, counted
from ..sources.metadata import CAPTION_ADVICE, json_caption
from ..sources.numbering import MISSING
from ..sources.scan import File
from ..sources.subsets import SourceEntry, Subset
from ..types import Clip, Item, Mask, Reference
from . import captions
from .buckets import Placement, same_aspect
from .frames import WindowRule, drop_frames, frames_covered, resample
from .rules import Rules

_HEAVY_CROP = 2 / 3
_HEAVY_UPSCALE = 1.5
_NO_CLIP_REFERENCE = "a clip, where a reference is a still picture"


@dataclass(frozen=True)
class Contents:
    """What was read, by path: a result's fields, or the reason why there is none."""

    pictures: Mapping[str, Any]
    motion: Mapping[str, Any]
    captions: Mapping[str, Any]


class ItemMaker:
    """Makes the items of one subset. `captioned` tells whether any of them had a caption."""

    def __init__(self, subset: Subset, rules: Rules, fps: int, contents: Contents, notes: Notes) -> None:
        self.clips: list[Clip] = []
        self.captioned = False
        self._subset = subset
        self._rules = rules
        self._fps = fps
        self._contents = contents
        self._notes = notes
        self._placements: dict[Size, Placement] = {}

    def items(self) -> Iterator[Item]:
        for entry in self._subset.entries:
            try:
                yield from self._entry_items(entry)
            except Unusable as error:
                self._notes.skip(entry.media.path, str(error))

    def _entry_items(self, entry: SourceEntry) -> list[Item]:
        settings, path = self._rules.settings, entry.media.path
        if not settings["num_repeats"]:
            raise Unusable("switched off: its folder has 0 repeats")
        probe, frame_files = self._frame_folder(entry) if entry.frames else (self._probe(entry.media), ())
        if self._subset.media == "clips" and not probe.times:
            raise Unusable("a picture: this part of the config takes only clips")
        size = (probe.width, probe.height)
        placement = self._place(size)
        mask = self._mask(entry, probe)
        references = self._references(entry, size, placement)
        text, rule, remarks = self._caption(entry)
        variants = captions.variants(text, rule)
        item = Item(
            path=Path(path),
            digest=probe.digest,
            size=size,
            bucket=placement.bucket,
            caption=captions.compose(text, rule),
            variants=variants,
            class_variants=captions.with_class_word(variants, rule),
            repeats=entry.repeats or settings["num_repeats"],
            batch_size=settings["batch_size"],
            group=self._subset.group,
            subset=printable(self._subset.name),
            loss_weight=settings["loss_weight"] * (settings["prior_loss_weight"] if settings["is_reg"] else 1.0),
            flip=settings["flip_aug"],
            caption_dropout=self._subset.settings.get("caption_dropout_rate"),
            caption_dropout_every=settings["caption_dropout_every_n_epochs"],
            cache_directory=self._subset.cache_directory,
            resized=placement.resized,
            interpolation=settings["resize_interpolation"] or "lanczos",
            mask=mask,
            references=references,
            regularisation=settings["is_reg"],
            frame_files=frame_files,
            stamp=entry.media.stamp,
        )
        items = self._windows(item, probe, self._rules.windows) if probe.times and self._rules.windows else [item]

        self.captioned |= bool(text) and not item.regularisation
        remarks += _scaling_remarks(size, placement)
        if settings["alpha_mask"] and mask is None:
            remarks.append("No alpha mask, so the whole picture counts")
        if any(reference.digest == probe.digest for reference in references):
            remarks.append("Its reference is an exact copy of it, which teaches the model to change nothing")
        for remark in (*probe.remarks, *remarks):
            self._notes.name(remark, path)
        return items

    def _probe(self, file: File) -> Probe:
        results = self._contents.motion if self._rules.windows else self._contents.pictures
        return Probe(*_fields(results, file))

    def _frame_folder(self, entry: SourceEntry) -> tuple[Probe, tuple[tuple[Path, str], ...]]:
        if not self._rules.windows:
            raise Unusable(NO_CLIPS)
        probes = [Probe(*_fields(self._contents.pictures, file, "bad frame")) for file in entry.frames]
        if len({(probe.width, probe.height) for probe in probes}) > 1:
            raise Unusable("bad frame: the pictures in the folder differ in size")
        digest = hashlib.sha256(" ".join(probe.digest for probe in probes).encode()).hexdigest()
        times = [round(index * MICROSECONDS / self._fps) for index in range(len(probes) + 1)]
        files = tuple((Path(file.path), probe.digest) for file, probe in zip(entry.frames, probes, strict=True))
        return probes[0]._replace(digest=digest, times=times), files

    def _place(self, size: Size) -> Placement:
        if size not in self._placements:
            _check_sides(size)
            if math.prod(size) <= self._rules.settings["skip_image_resolution"]:
                raise Unusable(f"too small: {size[0]}x{size[1]} is within skip_image_resolution")
            self._placements[size] = self._rules.buckets.place(size)
        return self._placements[size]

    def _mask(self, entry: SourceEntry, probe: Probe) -> Mask | None:
        if entry.mask:
            mask = Probe(*_fields(self._contents.pictures, entry.mask, "bad mask"))
            if not same_aspect((mask.width, mask.height), (probe.width, probe.height)):
                raise Unusable(f"bad mask: {mask.width}x{mask.height} does not fit {probe.width}x{probe.height}")
            if "-masklabel" in Path(entry.mask.path).name.lower():
                self._notes.name(
                    "The -masklabel files weigh the loss, where white counts, in", Path(entry.mask.path).parent
                )
            return Mask(Path(entry.mask.path), mask.digest, alpha=False)
        if self._rules.settings["alpha_mask"] and probe.transparent and not probe.times:
            return Mask(Path(entry.media.path), probe.digest, alpha=True)
        return None

    def _references(self, entry: SourceEntry, target: Size, placement: Placement) -> tuple[Reference, ...]:
        rule = self._rules.references
        if (count := sum(file.problem != MISSING for file in entry.references)) > rule.most:
            raise KilnError(
                f"{entry.media.path} has {count} references, and the model takes at most {rule.most}: "
                "remove some, or name fewer folders in reference_folders."
            )
        references = []
        for file in entry.references:
            name = "/".join(Path(file.path).parts[-2:])
            if file.problem == MISSING:
                raise Unusable(f"missing reference: {name}")
            try:
                probe = Probe(*_fields(self._contents.pictures, file))
                size = (probe.width, probe.height)
                _check_sides(size)
                placed = rule.place(size, target, placement)
            except Unusable as error:
                raise Unusable(
                    f"bad reference: {name} ({_NO_CLIP_REFERENCE if str(error) == NO_CLIPS else error})"
                ) from None
            for remark in (*probe.remarks, *_scaling_remarks(size, placed)):
                self._notes.name(remark, file.path)
            references.append(Reference(Path(file.path), probe.digest, size, *placed))
        return tuple(references)

    def _caption(self, entry: SourceEntry) -> tuple[str, captions.CaptionRule, list[str]]:
        """The text to train on, how to vary it, and what to say about it."""
        settings, rule = self._rules.settings, self._rules.captions
        text, alternatives, remarks = self._written(entry)
        if alternatives:
            rule = replace(rule, alternatives=True)
        if text is None or (settings["default_caption"] and not text.strip()):
            text = settings["default_caption"] or settings["class_tokens"] or ""
            if not (text and settings["is_reg"]):
                remarks.append(f"No caption, so {text!r} is used" if text else "No caption")
        elif not text.strip():
            remarks.append("Blank caption")
        text = text.strip()

        if "\ufffd" in text:
            remarks.append("Caption with a letter that was lost in saving (U+FFFD)")
        if unseen := captions.invisible_character(rule.prefix + text + rule.suffix):
            remarks.append(f"Caption with an invisible character (U+{ord(unseen):04X}), which a typed prompt lacks")
        if captions.unescaped(text) != text:
            self._notes.warn("Escaped brackets such as \\( are trained without the backslash, as a prompt is read.")
        if not rule.trigger and captions.has_placeholder(rule.prefix + text + rule.suffix):
            cause = "regularisation pictures get no trigger word" if settings["is_reg"] else "no trigger word is set"
            remarks.append(f"[trigger] or [name] is taken out of the caption, as {cause}")
        if rule.chooses_line:
            if len(captions.choices(text)) > MAX_VARIANTS:
                remarks.append(f"Caption cut to its first {MAX_VARIANTS} lines")
        elif "\n" in text and self._subset.dialect == "sd":
            remarks.append("Caption of several lines, used whole where sd-scripts reads only the first")
        return text, rule, remarks

    def _written(self, entry: SourceEntry) -> tuple[str | None, bool, list[str]]:
        """The caption as the user wrote it, whether its lines are alternatives, and remarks."""
        file, rule = entry.caption_file, self._rules.captions
        if not file:
            if entry.caption and len(entry.caption.encode()) > MAX_CAPTION_BYTES:
                raise Unusable(f"bad caption: over {MAX_CAPTION_BYTES:,} bytes")
            return entry.caption, entry.alternatives, []
        is_json = suffix_of(file.path) == ".json"
        asked_for = not is_json or suffix_of(self._rules.settings["caption_extension"] or "") == ".json"
        if not asked_for and isinstance(problem := self._contents.captions[file.path], str):
            self._notes.unread(f"JSON file that is {problem.partition(':')[0]}", "write a .txt file", file.path)
            return None, False, []
        text, guess = _fields(self._contents.captions, file, "bad caption")
        remarks = [f"Caption is not UTF-8 and was read as {guess}; check it and save it as UTF-8"] if guess else []
        if is_json:
            caption, unused = json_caption(text)
            for field in unused:
                self._notes.name("Field of the JSON files beside the pictures that is not trained on", field)
            if caption.text is not None:
                self._notes.name("Captions are read from the JSON files in", Path(file.path).parent)
                return caption.joined(rule.separator, rule.wildcards), caption.alternatives, remarks
        if not asked_for:
            self._notes.unread("JSON file that is damaged or holds no caption", CAPTION_ADVICE, file.path)
            return None, False, []
        return text, entry.alternatives, remarks

    def _timeline(self, item: Item, probe: Probe) -> tuple[int, ...]:
        found, seconds = len(probe.times) - 1, probe.times[-1] / MICROSECONDS
        if source_fps := self._rules.settings["source_fps"]:
            if not item.frame_files and abs(seconds * source_fps - found) > max(1, 0.05 * found):
                self._notes.name(f"Frame rate is not source_fps = {source_fps:g}, so the speed changes", item.path)
            elif source_fps < 0.95 * self._fps:
                self._notes.name(f"source_fps is under {self._fps}, so the clip plays faster", item.path)
            return drop_frames(found, source_fps, self._fps)
        if seconds * self._fps > MAX_CLIP_FRAMES:
            raise too_long()
        return resample(probe.times, self._fps)

    def _windows(self, item: Item, probe: Probe, rule: WindowRule) -> list[Item]:
        found, source_fps = len(probe.times) - 1, self._rules.settings["source_fps"]
        timeline = self._timeline(item, probe)
        available, advice = len(timeline), ""
        if source_fps and rule.head_only:
            # musubi-tuner stops reading once its counter reaches the longest window, which a slow clip cannot fill.
            available = len(drop_frames(found, source_fps, self._fps, stop=rule.longest))
            if available < min(len(timeline), rule.longest):
                advice = f", as only {available} frames are read with source_fps = {source_fps:g}; remove that key"

        windows = rule.windows(available)
        if longest_only := self._rules.settings["longest_window"]:
            windows = [window for window in windows if window[1] == windows[-1][1]]
        longest = windows[-1][1] if windows else 0
        if longest * math.prod(item.bucket) > MAX_WINDOW_PIXELS:
            raise Unusable(f"too large: {longest} frames of {item.bucket[0]}x{item.bucket[1]} in one window")
        self.clips.append(Clip(item.path, found, len(timeline), frames_covered(windows), rule.needed))
        if not windows:
            counts = f"{counted(found, 'frame')} found, {len(timeline)} at {self._fps} fps, {rule.needed} needed"
            raise Unusable(f"too short: {counts}{advice}")
        if rule.extraction != "full" and longest < rule.longest and not longest_only:
            self._notes.name(f"Too short for the windows of {rule.longest} frames{advice}", item.path)

        keyframes = [None, *((number, stamp) for number, stamp in probe.keyframes)]
        numbers = [number for number, _ in probe.keyframes]
        clip = replace(item, timeline=timeline, source_fps=source_fps)
        return [
            replace(clip, start=start, frames=length, keyframe=keyframes[bisect_right(numbers, timeline[start])])
            for start, length in windows
        ]


def _check_sides(size: Size) -> None:
    if min(size) < MIN_SIDE:
        raise Unusable(f"too small: {size[0]}x{size[1]} has a side under {MIN_SIDE} px")


def _scaling_remarks(size: Size, placement: Placement) -> Iterator[str]:
    if math.prod(placement.bucket) < _HEAVY_CROP * math.prod(placement.resized):
        yield "Heavy crop, which loses over a third of the picture"
    if placement.resized[0] > _HEAVY_UPSCALE * size[0]:
        yield f"Upscaled more than {_HEAVY_UPSCALE} times"


def _fields(results: Mapping[str, Any], file: File, role: str = "") -> Any:
    """A file's result. `role` is the category under which a companion file's failure is reported."""
    result = results[file.path]
    if isinstance(result, str):
        raise Unusable(f"{role}: {Path(file.path).name} ({result})" if role else result)
    return result
