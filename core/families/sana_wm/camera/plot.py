"""A map of a camera path, seen from above."""

import math

import torch
from PIL import Image, ImageDraw, ImageFont

from ....settings.sana_wm import FPS, WorldSettings
from .path import CameraPath

_SIDE = 512
_SMOOTHING = 2
_BACKGROUND = (24, 26, 31)
_GRID = (44, 47, 55)
_TEXT = (205, 208, 215)
_EARLY = (80, 170, 255)
_LATE = (255, 150, 60)
_LEFT_OUT = (110, 113, 120)
_VIEWS = 12

Point = tuple[float, float]


def plot(path: CameraPath) -> Image.Image:
    """The first camera looks up the page. Wedges show the field of view, and colour runs from start to end.

    What the streaming mode leaves out is grey.
    """
    side = _SIDE * _SMOOTHING
    poses = path.relative().double()
    places = poses[:, [0, 2], 3]
    low, high = places.amin(0), places.amax(0)
    extent = max(float((high - low).max()), 0.5)
    scale = 0.62 * side / extent
    flip = torch.tensor([scale, -scale], dtype=torch.float64)
    points: list[Point] = [(x, y) for x, y in ((places - (low + high) / 2) * flip + side / 2).tolist()]

    image = Image.new("RGB", (side, side), _BACKGROUND)
    draw = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(side // 36)
    square = _round_number(extent / 4)
    _grid(draw, points[0], square * scale, side)
    left_out = WorldSettings("streaming").left_out(len(points))
    last = len(points) - 1 - left_out
    for index in sorted({round(view * (len(points) - 1) / _VIEWS) for view in range(_VIEWS + 1)}):
        heading = math.degrees(math.atan2(-poses[index, 2, 2], poses[index, 0, 2]))
        colour = _colour(index, last)
        box = _around(points[index], side / 15)
        draw.pieslice(box, heading - path.fov / 2, heading + path.fov / 2, (*colour, 45), (*colour, 150), _SMOOTHING)
    for index in range(1, len(points)):
        draw.line(points[index - 1 : index + 1], _colour(index, last), 3 * _SMOOTHING)
    draw.ellipse(_around(points[0], side / 70), _EARLY)
    draw.ellipse(_around(points[last], side / 100), _LATE)

    margin = side // 40
    heights = -poses[:, 1, 3]
    caption = f"{len(points)} frames, {len(points) / FPS:.1f} s, {path.fov:g}° view, from above"
    footer = f"one square is {square:g}"
    if heights.abs().max() > extent / 100:
        footer += f", height {float(heights.min()) + 0:.2g} to {float(heights.max()) + 0:.2g}"
    draw.text((margin, margin), caption, _TEXT, font)
    if left_out:
        draw.text((margin, 3 * margin), f"grey: the last {left_out}, which streaming leaves out", _TEXT, font)
    draw.text((margin, side - margin), footer, _TEXT, font, "ls")
    draw.text((side - 5 * margin, side - margin), "start", _EARLY, font, "rs")
    draw.text((side - margin, side - margin), "end", _LATE, font, "rs")
    return image.reduce(_SMOOTHING)


def _grid(draw: ImageDraw.ImageDraw, origin: Point, spacing: float, side: int) -> None:
    for line in range(math.ceil(side / spacing) + 1):
        x, y = (coordinate % spacing + line * spacing for coordinate in origin)
        draw.line((x, 0, x, side), _GRID, _SMOOTHING)
        draw.line((0, y, side, y), _GRID, _SMOOTHING)


def _round_number(value: float) -> float:
    """The largest of 1, 2 or 5 times a power of ten that is not above `value`."""
    power = 10.0 ** math.floor(math.log10(value))
    return next((factor * power for factor in (5, 2) if factor * power <= value), power)


def _around(point: Point, radius: float) -> tuple[float, float, float, float]:
    return point[0] - radius, point[1] - radius, point[0] + radius, point[1] + radius


def _colour(frame: int, last: int) -> tuple[int, ...]:
    if frame > last:
        return _LEFT_OUT
    progress = frame / max(1, last)
    return tuple(round(early + (late - early) * progress) for early, late in zip(_EARLY, _LATE, strict=True))
