"""Labelled grids and line charts, drawn with Pillow alone."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from ..files import write_bytes
from .parameters import PNG_KEY
from .types import CHART_MARK, MARK, PICTURE_MARK

_INK, _FAINT, _GAP = "#222222", "#e4e4e4", 8
_MARK_COLOUR = "#8a3ab0"


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, float]]
    colour: str
    dots: bool = False


def to_image(frame: Any) -> Image.Image:
    """A tensor [height, width, 3] in 0..1."""
    return Image.fromarray(frame.mul(255).round().byte().numpy())


def save_png(path: Path, image: Image.Image, parameters: str = "") -> None:
    """Marked as ours, so that it does not join a dataset by accident."""
    buffer, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text(MARK, image.info.get(MARK, PICTURE_MARK))
    if parameters:
        text.add_text(PNG_KEY, parameters)
    image.save(buffer, "PNG", pnginfo=text)
    write_bytes(path, buffer.getvalue(), durable=False)


def labelled_rows(rows: Sequence[tuple[str, Sequence[Image.Image]]], height: int | None = None) -> Image.Image:
    """Each row of pictures under its label. `height` scales them all to it."""
    font = ImageFont.load_default(15)
    if height:
        rows = [(label, [p.resize((max(1, p.width * height // p.height), height)) for p in row]) for label, row in rows]
    heights = [max(picture.height for picture in row) + _GAP + (22 if label else 0) for label, row in rows]
    width = max(max(sum(p.width + _GAP for p in row), round(font.getlength(label)) + _GAP) for label, row in rows)
    sheet = Image.new("RGB", (width + _GAP, sum(heights) + _GAP), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for (label, row), row_height in zip(rows, heights, strict=True):
        pen.text((_GAP, top), label, _INK, font)
        left = _GAP
        for picture in row:
            sheet.paste(picture, (left, top + (22 if label else 0)))
            left += picture.width + _GAP
        top += row_height
    return _as_chart(sheet)


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    size: tuple[int, int] = (640, 320),
    marks: Sequence[tuple[float, str]] = (),
) -> Image.Image:
    """Drawn at twice the size and reduced, which smooths the lines. `marks` are upright lines with a label."""
    image, font = Image.new("RGB", (2 * size[0], 2 * size[1]), "white"), ImageFont.load_default(24)
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = 110, 90, image.width - 40, image.height - 80
    series = [line for line in series if line.points]
    points = [point for line in series for point in line.points] or [(0, 0)]
    xs, ys = (_ticks([point[axis] for point in points]) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return left + across * (right - left), bottom - up * (bottom - top)

    pen.text((left, 8), title, _INK, ImageFont.load_default(28))
    pen.text(((left + right) / 2, image.height - 6), x_label, _INK, font, anchor="md")
    for x in xs:
        pen.text((place(x, 0)[0], bottom + 10), f"{x:g}", _INK, font, anchor="mt")
    for y in ys:
        pen.line([place(xs[0], y), place(xs[-1], y)], _FAINT, 2)
        pen.text((left - 12, place(0, y)[1]), f"{y:g}", _INK, font, anchor="rm")
    for x, label in marks:
        pen.line([place(x, ys[0]), place(x, ys[-1])], _MARK_COLOUR, 3)
        pen.text((place(x, 0)[0], top + 4), f" {label} ", _MARK_COLOUR, font, anchor="la" if x < xs[-1] / 2 else "ra")
    legend = float(left)
    for line in series:
        path = [place(*point) for point in line.points]
        pen.line(path, line.colour, 3)
        for x, y in path if line.dots or len(path) == 1 else ():
            pen.ellipse((x - 6, y - 6, x + 6, y + 6), line.colour)
        pen.line([(legend, 62), (legend + 26, 62)], line.colour, 6)
        pen.text((legend + 34, 62), line.label, _INK, font, anchor="lm")
        legend += 64 + font.getlength(line.label)
    return _as_chart(image.reduce(2))


def _as_chart(image: Image.Image) -> Image.Image:
    image.info[MARK] = CHART_MARK
    return image


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = (high - low or abs(high) or 1) / 6
    unit = 10 ** math.floor(math.log10(rough))
    step = unit * next(factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [tick * step for tick in range(first, max(first + 1, math.ceil(high / step)) + 1)]
