"""Generated, captioned shapes: the whole world of the tiny models, and the concepts that the demos add to it."""

import random
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

COLOURS: dict[str, Colour] = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (40, 80, 220),
    "yellow": (240, 200, 30),
    "purple": (150, 50, 190),
    "cyan": (30, 200, 210),
}
SHAPES = ("circle", "square", "triangle")
MOTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
PAPER: Colour = (238, 238, 238)

NEW_SHAPE = "ring"
NEW_MOTION = "growing"

_OVERSAMPLE = 4


@dataclass(frozen=True)
class Figure:
    shape: str
    colour: Colour
    x: float
    y: float
    radius: float


def draw(figures: list[Figure], size: tuple[int, int], paper: Colour = PAPER) -> Image.Image:
    canvas = Image.new("RGB", (size[0] * _OVERSAMPLE, size[1] * _OVERSAMPLE), paper)
    pen = ImageDraw.Draw(canvas)
    for figure in figures:
        x, y, r = (value * _OVERSAMPLE for value in (figure.x, figure.y, figure.radius))
        if figure.shape == "square":
            pen.rectangle((x - 0.85 * r, y - 0.85 * r, x + 0.85 * r, y + 0.85 * r), figure.colour)
        elif figure.shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + 0.85 * r), (x - r, y + 0.85 * r)], figure.colour)
        elif figure.shape == NEW_SHAPE:
            pen.ellipse((x - r, y - r, x + r, y + r), outline=figure.colour, width=round(0.45 * r))
        else:
            pen.ellipse((x - r, y - r, x + r, y + r), figure.colour)
    return canvas.reduce(_OVERSAMPLE)


def picture(rng: random.Random, colour: str, shape: str, size: tuple[int, int] = (64, 64)) -> Image.Image:
    radius = min(size) * (rng.uniform(0.32, 0.4) if shape == NEW_SHAPE else rng.uniform(0.22, 0.4))
    x, y = (rng.uniform(radius + 2, side - radius - 2) for side in size)
    return draw([Figure(shape, COLOURS[colour], x, y, radius)], size)


def clip(rng: random.Random, colour: str, shape: str, motion: str, frames: int = 9, side: int = 64) -> np.ndarray:
    """uint8 [frames, side, side, 3]."""
    radius = side * rng.uniform(0.17, 0.24)
    dx, dy = MOTIONS.get(motion, (0, 0))
    travel = side * 0.3
    growth = 0.9 if motion == NEW_MOTION else 0.0
    margins = [radius * (1 + growth) + abs(d) * travel / 2 + 1 for d in (dx, dy)]
    x, y = (rng.uniform(margin, side - margin) for margin in margins)
    middle = Figure(shape, COLOURS[colour], x, y, radius)
    poses = [
        replace(middle, x=x + dx * travel * (t - 0.5), y=y + dy * travel * (t - 0.5), radius=radius * (1 + growth * t))
        for t in np.linspace(0, 1, frames)
    ]
    return np.stack([np.asarray(draw([pose], (side, side))) for pose in poses])


def caption(colour: str, shape: str, motion: str | None = None) -> str:
    if motion is None:
        return f"a {colour} {shape}"
    return f"a {colour} {shape} {'moving ' + motion if motion in MOTIONS else motion}"
