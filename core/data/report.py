"""Showing a dataset before training: as text, as JSON, and as the pictures that are trained on."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import KilnError
from ..files import write_bytes
from ..media.charts import save_png
from ..paths import ANYWHERE
from ..progress import Progress, silent
from ..report import escaped, one_line
from ..threads import for_each
from .batches import steps_per_epoch
from .notes import LEFT_OUT, NOT_NEEDED, OURS, UNUSED_REFERENCE, base_folder, count_reasons, counted, short_name
from .pixels import load_pixels, pixel_key, reference_items
from .sources.outputs import EXPORT_MARKER
from .types import Dataset, Item, Skipped

_MAX_ROWS = 200
_MAX_ALIKE = 3
_MAX_EXAMPLE_LENGTH = 80
_MAX_WARNING_LENGTH = 2000
_FULL_LIST = "`framekiln dataset --json` lists all"


def describe(dataset: Dataset) -> str:
    base = base_folder(ANYWHERE.check(dataset.options.source))
    items, training = dataset.items, _training(dataset)
    lines = [
        f"{counted(len(items), 'item')} from {counted(len({item.path for item in items}), 'file')}: "
        f"{counted(sum(item.repeats for item in training), 'sample')} "
        f"in {counted(steps_per_epoch(training), 'step')} per epoch."
    ]
    if pairs := [item for item in items if item.references]:
        files = {reference.path for item in pairs for reference in item.references}
        lines.append(f"Pairs: {counted(len(pairs), 'item')} with {counted(len(files), 'reference')}.")
    if held_out := len(items) - len(training):
        lines.append(f"Held out for validation: {counted(held_out, 'item')}.")
    if regularisation := sum(item.regularisation for item in items):
        lines.append(f"Regularisation: {counted(regularisation, 'item')}.")
    if preserved := [item.class_variants[0] for item in training if item.class_variants]:
        example = one_line(preserved[0][:_MAX_EXAMPLE_LENGTH])
        lines.append(f'Output preservation: {counted(len(preserved), "item")}, with captions such as "{example}".')

    buckets = [
        f"{shape_label(row['bucket'], row['frames'])}: "
        f"{counted(row['items'], 'item')}, {counted(row['samples'], 'sample')}"
        for row in _buckets(dataset)
    ]
    clips = [
        f"{short_name(clip.path, base)}: {counted(clip.found, 'frame')} found, {clip.resampled} after resampling, "
        f"{clip.used} used, {clip.needed} needed"
        for clip in dataset.clips
    ]
    concepts = _concept_rows(dataset, base)
    sections = {
        "Warnings": _warnings(dataset),
        f"Skipped ({count_reasons(dataset.skipped)})": _capped(_skipped_rows(dataset.skipped, base)),
        "Concepts": _capped(concepts) if len(concepts) > 1 else [],
        "Buckets": _capped(buckets),
        "Clips": _capped(clips),
    }
    for title, rows in sections.items():
        if rows:
            lines += ["", f"{title}:", *(f"  {row}" for row in rows)]
    return escaped("\n".join(lines))


def faults(dataset: Dataset) -> list[str]:
    """In short, for the top of a longer report."""
    skipped = [f"Skipped files: {count_reasons(dataset.skipped)}."] if dataset.skipped else []
    return [escaped(line) for line in (*_warnings(dataset), *skipped)]


def _warnings(dataset: Dataset) -> list[str]:
    return [
        warning if len(warning) <= _MAX_WARNING_LENGTH else f"{warning[:_MAX_WARNING_LENGTH]}... ({_FULL_LIST})"
        for warning in dataset.warnings
    ]


def as_json(dataset: Dataset, exported: Sequence[Path] | None = None) -> dict[str, Any]:
    items = [
        {
            "path": str(item.path),
            "size": list(item.size),
            "bucket": list(item.bucket),
            "caption": item.caption,
            "variants": list(item.variants),
            "class_variants": list(item.class_variants),
            "start": item.start,
            "frames": item.frames,
            "repeats": item.repeats,
            "batch_size": item.batch_size,
            "group": item.group,
            "loss_weight": item.loss_weight,
            "flip": item.flip,
            "masked": item.mask is not None,
            "references": [
                {"path": str(each.path), "size": list(each.size), "bucket": list(each.bucket)}
                for each in item.references
            ],
            "validation": item.validation,
            "regularisation": item.regularisation,
        }
        for item in dataset.items
    ]
    if exported is not None:
        for row, path in zip(items, exported, strict=True):
            row["exported"] = str(path)
    return {
        "items": items,
        "skipped": [{"path": str(entry.path), "reason": entry.reason} for entry in dataset.skipped],
        "warnings": list(dataset.warnings),
        "pairs": sum(bool(item.references) for item in dataset.items),
        "concepts": _concepts(dataset),
        "buckets": _buckets(dataset),
        "clips": [asdict(clip) | {"path": str(clip.path)} for clip in dataset.clips],
        "steps_per_epoch": steps_per_epoch(_training(dataset)),
    }


def export(dataset: Dataset, folder: Path, progress: Progress = silent) -> list[Path]:
    """Write each item's picture or first frame as a PNG, beside its references. Returns the items' own paths."""
    _keep_apart(dataset, ANYWHERE.check(folder))
    paths = [
        folder / f"{index:05}_{re.sub(r'[^-0-9A-Za-z]+', '_', item.path.stem)[:40]}_{pixel_key(item)[:8]}.png"
        for index, item in enumerate(dataset.items)
    ]

    def write(job: tuple[Item, Path], _: Callable[[], None]) -> None:
        item, path = job
        save_png(path, first_frame(item))
        for number, reference in enumerate(reference_items(item), 1):
            save_png(path.with_stem(f"{path.stem}_reference{number}"), first_frame(reference))

    for_each(list(zip(dataset.items, paths, strict=True)), write, "Exporting", progress)
    return paths


def first_frame(item: Item) -> Image.Image:
    return Image.fromarray(load_pixels(replace(item, frames=1))[0])


def shape_label(bucket: Sequence[int], frames: int) -> str:
    return f"{bucket[0]}x{bucket[1]}" + (f", {frames} frames" if frames > 1 else "")


def files_read(dataset: Dataset) -> set[Path]:
    """The user's pictures, clips, masks and references, usable or not."""
    read = {entry.path for entry in dataset.skipped if not entry.reason.startswith(OURS)}
    for item in dataset.items:
        read |= {item.path, *(path for path, _ in item.frame_files), *([item.mask.path] if item.mask else [])}
        read |= {reference.path for reference in item.references}
    return read


def _keep_apart(dataset: Dataset, folder: Path) -> None:
    """Exports must neither replace the dataset's files nor join them at the next load."""
    read = files_read(dataset)
    holders = {path.parent for path in read} | {Path(os.path.realpath(p)).parent for p in read if os.path.islink(p)}
    source = ANYWHERE.check(dataset.options.source)
    nested = folder.is_relative_to(source)
    above_media = nested and any(holder.is_relative_to(folder) for holder in holders)
    if folder in holders or folder == source or above_media:
        raise KilnError(f"{folder} holds files of the dataset: export to another folder.")
    if nested:
        write_bytes(folder / EXPORT_MARKER, b"", durable=False)


def _training(dataset: Dataset) -> list[Item]:
    return [item for item in dataset.items if not item.validation]


def _concepts(dataset: Dataset) -> list[dict[str, Any]]:
    """A row for each subset. Folders of one name in different places count apart."""
    members = defaultdict(list)
    for item in dataset.items:
        members[item.subset, item.path.parent, item.regularisation].append(item)
    return [
        {
            "name": name,
            "folder": str(folder),
            "regularisation": regularisation,
            "files": len({item.path for item in items}),
            "samples": sum(item.repeats for item in items if not item.validation),
        }
        for (name, folder, regularisation), items in members.items()
    ]


def _concept_rows(dataset: Dataset, base: Path) -> list[str]:
    concepts = _concepts(dataset)
    total = sum(concept["samples"] for concept in concepts)
    rows = []
    for concept in concepts:
        folder = Path(concept["folder"])
        label = _folder_name(folder, base)
        if one_line(concept["name"]) != one_line(folder.name):
            label = f"{one_line(concept['name'])} ({label})"
        if concept["regularisation"]:
            label += ", regularisation"
        counts = f"{counted(concept['files'], 'file')}, {counted(concept['samples'], 'sample')}"
        rows.append(f"{label}: {counts} ({concept['samples'] / max(1, total):.0%})")
    return rows


def _skipped_rows(skipped: Sequence[Skipped], base: Path) -> list[str]:
    """Faults first. Files that are left out by design follow, with one row for many in a folder."""
    rows = []
    by_design = defaultdict(list)
    for entry in skipped:
        if entry.reason.startswith((LEFT_OUT, NOT_NEEDED, OURS, "switched off", f"{UNUSED_REFERENCE}: the model")):
            by_design[entry.path.parent, entry.reason].append(entry.path)
        else:
            rows.append(f"{short_name(entry.path, base)}: {entry.reason}")
    for (folder, reason), paths in by_design.items():
        if len(paths) > _MAX_ALIKE:
            rows.append(f"{_folder_name(folder, base)}: {counted(len(paths), 'file')}, {reason}")
        else:
            rows += [f"{short_name(path, base)}: {reason}" for path in paths]
    return rows


def _folder_name(folder: Path, base: Path) -> str:
    return one_line(folder.name) if folder == base else short_name(folder, base)


def _buckets(dataset: Dataset) -> list[dict[str, Any]]:
    items = Counter((item.bucket, item.frames) for item in dataset.items)
    samples: Counter[tuple[tuple[int, int], int]] = Counter()
    for item in _training(dataset):
        samples[item.bucket, item.frames] += item.repeats
    return [
        {"bucket": list(bucket), "frames": frames, "items": count, "samples": samples[bucket, frames]}
        for (bucket, frames), count in sorted(items.items())
    ]


def _capped(rows: list[str]) -> list[str]:
    hidden = len(rows) - _MAX_ROWS
    return [*rows[:_MAX_ROWS], f"and {hidden:,} more ({_FULL_LIST})"] if hidden > 0 else rows
