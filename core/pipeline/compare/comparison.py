"""Sampling a grid: a column per checkpoint, and a row per prompt and strength."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ...errors import KilnError
from ...media.charts import save_png
from ...media.grid import Grid
from ...media.parameters import lora_field, lora_name, parameters_text, request_fields, run_holding
from ...media.types import Size
from ...media.writer import mp4_writer
from ...progress import Progress, silent
from ...report import Report
from ...settings.compare import MAX_CELLS, CompareSettings
from ...settings.declaring import filled_in
from ...settings.preview_lines import OPTIONS, PreviewLine
from ...settings.request import Request
from ...settings.stock import EXPERT_SUFFIXES
from ...train.run.folder import Run
from .columns import Column, columns_of
from .subject import Subject

_OF_PREVIEWS = ("negative", "steps", "cfg", "width", "height", "frames")
_LARGEST_PICTURE = 12_000
_LARGEST_CLIP = 3600
"""Pixels of cells along a side. With its labels, a clip then stays near the 4096 that players take."""


@dataclass(frozen=True)
class Row:
    line: str
    request: Request
    strength: float


@dataclass(frozen=True)
class Comparison:
    subject: Subject
    columns: list[Column]
    rows: list[Row]
    grid: Grid
    cells: dict[tuple[int, int], np.ndarray]
    """By row and column. One that failed is missing."""
    report: Report

    @property
    def length(self) -> int:
        return max(map(len, self.cells.values()))

    @property
    def suffix(self) -> str:
        return ".png" if self.length == 1 else ".mp4"

    def frames(self) -> Iterator[Image.Image]:
        return self.grid.frames(self.cells)

    def save(self, file: Path) -> None:
        if self.length == 1:
            save_png(file, next(self.frames()), self._parameters())
            return
        with mp4_writer(file, self.subject.fps, self._parameters()) as video:
            for frame in self.frames():
                video.add(np.asarray(frame)[None])

    def outcome(self, file: object) -> str:
        return f"{len(self.rows)} by {len(self.columns)} cells; the grid is {file}"

    def as_json(self) -> list[dict[str, Any]]:
        """The cells, row by row."""
        return [
            {
                "row": r,
                "column": c,
                "prompt": row.request.prompt,
                "seed": row.request.seed,
                "step": column.step,
                "lora": str(column.files[0]) if column.files else None,
                "strength": row.strength if column.files else 0,
                "box": self.grid.boxes[r][c],
                "failed": (r, c) not in self.cells,
            }
            for r, row in enumerate(self.rows)
            for c, column in enumerate(self.columns)
        ]

    def _parameters(self) -> str:
        """The first row's, and then what the other rows and the columns put in its place."""
        request = self.rows[0].request
        fields = request_fields(request) | self.subject.fields(request)
        compared = [
            (file, strength) for column in self.columns for file in column.files for strength in self._strengths
        ]
        fields |= {"Model": self.subject.name, "LoRAs": lora_field(self.subject.loras), "Columns": lora_field(compared)}
        for number, row in enumerate(self.rows, 1):
            fields[f"Row {number}"] = f"{row.line} (seed {row.request.seed}, strength {row.strength:g})"
        return parameters_text(request.prompt, request.negative, fields)

    @property
    def _strengths(self) -> list[float]:
        return list(dict.fromkeys(row.strength for row in self.rows))


def is_grid(file: Path) -> bool:
    """By its parameters, which a PNG and an MP4 both hold near their start."""
    with file.open("rb") as opened:
        return b", Row 1: " in opened.read(2**20)


def runs_at(folder: Path, experts: int) -> list[Run]:
    """For two experts, `folder` is the name that they were trained under, or the folder of either."""
    if experts == 1:
        return [Run(folder)]
    name = os.path.abspath(folder).removesuffix(EXPERT_SUFFIXES[0]).removesuffix(EXPERT_SUFFIXES[1])
    return [Run(Path(name + suffix)) for suffix in EXPERT_SUFFIXES]


def compare_checkpoints(
    subject: Subject, runs: Sequence[Run], settings: CompareSettings, shared: Request, progress: Progress = silent
) -> Comparison:
    """`shared` holds what the prompts have in common, but for the seed. Mistakes are refused before any sample."""
    report = Report()
    columns = columns_of(runs, settings.chosen(), report)
    subject = _as_base(subject, runs, report)
    rows = _rows(subject, runs[0], settings, shared, report)
    if (count := len(rows) * len(columns)) > MAX_CELLS:
        raise KilnError(f"That is {count} cells, of {MAX_CELLS} at most: give fewer prompts, strengths or checkpoints.")
    if len(columns) > 1:
        subject.with_loras(columns[-1].files, 1.0)
    sizes = _sizes(rows, len(columns), report)
    cells = _sampled(subject, columns, rows, sizes, progress, report)

    labels = [_label(row, settings) for row in rows]
    title = f"{runs[0].folder.name} on {subject.name}"
    grid = Grid(title, [column.label for column in columns], list(zip(labels, sizes, strict=True)))
    if lacking := "".join(sorted(grid.lettering.lacking)):
        report.note(f"No font on this machine has {lacking[:20]}, so the labels give their codes: install Noto Sans.")
    return Comparison(subject, columns, rows, grid, cells, report)


def _as_base(subject: Subject, runs: Sequence[Run], report: Report) -> Subject:
    """A model that comes from training carries the run's LoRA, which the first column must not."""
    folders = {run.folder.resolve() for run in runs}
    own = [file for file, _ in subject.loras if (run := run_holding(file)) and run.resolve() in folders]
    subject = subject.without(own)
    for file, _ in subject.loras:
        report.note(f"{lora_name(file)} is on the model, so it is in every cell, the base model's too.")
    trained_on = (runs[0].recorded() or {})["model"]["name"]
    if trained_on != subject.name:
        report.note(f"The run was trained on {trained_on}, and is shown on {subject.name}.")
    return subject


def _rows(subject: Subject, run: Run, settings: CompareSettings, shared: Request, report: Report) -> list[Row]:
    trained = (run.recorded() or {})["settings"]
    if not (lines := settings.prompts or trained.get("preview_prompts")):
        raise KilnError(f"There is no prompt, and {run.folder.name} has no preview prompts to use: give one.")
    if not settings.prompts:
        unset = (name for name in _OF_PREVIEWS if getattr(shared, name) in (None, ""))
        shared = replace(shared, **{name: trained[key] for name in unset if (key := f"preview_{name}") in trained})
    default_seed = 0 if settings.prompts else trained["seed"]
    shared = replace(shared, seed=default_seed if settings.seed is None else settings.seed)
    if trained.get("task") == "image-to-video" and shared.start_image is None:
        raise KilnError(f"{run.folder.name} was trained for image-to-video: give an image to start from.")
    rows = []
    for line in lines:
        parsed = PreviewLine.parse(line)
        if unused := ", ".join(parsed.unused()):
            report.not_engaged[f"{unused} in a prompt"] = f"a prompt takes only --{', --'.join(OPTIONS)}"
        request = subject.filled(asked := parsed.request(shared), report)
        report.defaults = filled_in(asked, request) | report.defaults
        rows += [Row(line, request, strength) for strength in dict.fromkeys(settings.strengths)]
    return rows


def _label(row: Row, settings: CompareSettings) -> str:
    """The prompt goes last, as a long one is cut short."""
    own = {OPTIONS[name]: value for name, value in PreviewLine.parse(row.line).options if name in OPTIONS}
    facts = {"strength": f"{row.strength:g}"} if settings.strengths != (1,) else {}
    facts |= {"seed": str(row.request.seed)} | {name: value[:40] for name, value in own.items()}
    return f"{', '.join(f'{name} {value}' for name, value in facts.items())}: {row.request.prompt or '(no prompt)'}"


def _sizes(rows: Sequence[Row], columns: int, report: Report) -> list[Size]:
    """Of each row's cells. They are as they were sampled, unless nothing would open such a grid."""
    sizes = [(row.request.width or 0, row.request.height or 0) for row in rows]
    largest = _LARGEST_PICTURE if all(row.request.frames == 1 for row in rows) else _LARGEST_CLIP
    scale = largest / max(columns * max(width for width, _ in sizes), sum(height for _, height in sizes))
    if scale >= 1:
        return sizes
    report.note(f"The cells are shown at {scale:.0%} of their size: compare fewer at once to see them whole.")
    return [(max(1, int(width * scale)), max(1, int(height * scale))) for width, height in sizes]


def _sampled(
    subject: Subject,
    columns: Sequence[Column],
    rows: Sequence[Row],
    sizes: Sequence[Size],
    progress: Progress,
    report: Report,
) -> dict[tuple[int, int], np.ndarray]:
    """A LoRA is applied once for all its prompts, and the base model is sampled once for all strengths."""
    strengths = list(dict.fromkeys(row.strength for row in rows))
    encoded = {row.line: subject.encode(row.request, progress) for row in rows[:: len(strengths)]}
    total = len(rows) // len(strengths) + len(rows) * (len(columns) - 1)
    cells: dict[tuple[int, int], np.ndarray] = {}
    done = 0

    def tick(*_: object) -> None:
        progress("Comparing", done, total)

    def cell(model: Subject, number: int) -> np.ndarray:
        nonlocal done
        row = rows[number]
        pixels = model.sample(row.request, encoded[row.line], tick, report)
        done += 1
        return _as_cell(pixels, sizes[number])

    for first in range(0, len(rows), len(strengths)):
        cells |= dict.fromkeys(((first + n, 0) for n in range(len(strengths))), cell(subject, first))
    for place, column in enumerate(columns[1:], 1):
        for first, strength in enumerate(strengths):
            try:
                model = subject.with_loras(column.files, strength)
                for number in range(first, len(rows), len(strengths)):
                    cells[number, place] = cell(model, number)
            except KilnError as error:  # One checkpoint that has diverged must not cost the others.
                report.note(f"Step {column.step} at strength {strength:g} failed, and is left grey. {error}")
    return cells


def _as_cell(pixels: Tensor, size: Size) -> np.ndarray:
    if not pixels.isfinite().all():
        raise KilnError("The sample holds NaN or infinite values: lower the strength, or use fp32.")
    return np.stack([Image.fromarray(frame).resize(size, Image.Resampling.LANCZOS) for frame in pixels.byte().numpy()])
