"""What the two demos teach."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..files import write_bytes
from ..media.charts import save_png
from ..media.writer import write_mp4
from ..settings.train import TrainSettings
from . import judge, shapes


@dataclass(frozen=True)
class Lesson:
    model: str
    concept: str
    prompt: Callable[[str], str]
    """From a colour."""
    write_example: Callable[[random.Random, str, Path], None]
    shows_concept: Callable[[np.ndarray], bool]
    """Of [frames, height, width, 3]."""
    training: TrainSettings
    batch_size: int

    def write_dataset(self, folder: Path, examples: int = 48) -> None:
        rng = random.Random(0)
        colours = list(shapes.COLOURS)
        for number in range(examples):
            colour = colours[number % len(colours)]
            stem = folder / f"{self.concept}-{number:02}"
            self.write_example(rng, colour, stem)
            write_bytes(stem.with_suffix(".txt"), self.prompt(colour).encode(), durable=False)


def _write_ring(rng: random.Random, colour: str, stem: Path) -> None:
    save_png(stem.with_suffix(".png"), shapes.picture(rng, colour, shapes.NEW_SHAPE))


def _write_growth(rng: random.Random, colour: str, stem: Path) -> None:
    write_mp4(stem.with_suffix(".mp4"), shapes.clip(rng, colour, "circle", shapes.NEW_MOTION), 24)


NEW_SHAPE = Lesson(
    "tiny-anima",
    shapes.NEW_SHAPE,
    lambda colour: shapes.caption(colour, shapes.NEW_SHAPE),
    _write_ring,
    lambda frames: judge.is_ring(frames[0]),
    TrainSettings(
        steps=400,
        schedule="cosine",
        warmup_steps=10,
        caption_dropout=0.1,
        timestep_shift=2.0,
        gradient_checkpointing=False,
    ),
    batch_size=12,
)
NEW_MOTION = Lesson(
    "tiny-hunyuan15",
    shapes.NEW_MOTION,
    lambda colour: shapes.caption(colour, "circle", shapes.NEW_MOTION),
    _write_growth,
    lambda frames: judge.motion_of(frames) == shapes.NEW_MOTION,
    TrainSettings(steps=300, schedule="cosine", warmup_steps=10, caption_dropout=0.1, gradient_checkpointing=False),
    batch_size=8,
)
