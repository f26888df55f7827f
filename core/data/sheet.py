"""A contact sheet of the crops that are trained on."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from ..errors import KilnError
from ..media.charts import save_png
from ..media.labels import Lettering
from ..media.types import Size, suffix_of
from ..paths import ANYWHERE
from ..progress import Progress, silent
from ..threads import for_each
from .notes import counted
from .pixels import load_mask, open_picture, reference_items
from .report import files_read, first_frame, shape_label
from .types import Dataset, Item

_CELL = 192
_GAP = 10
_LINE = 15
_HEADER = 2 * _LINE
_WIDTH = _CELL + _GAP
_HEIGHT = _CELL + 3 * _LINE + 2 * _GAP
_MIN_COLUMNS = 2
_CELLS_PER_REGULARISATION = 8
_BACKGROUND = (32, 33, 36)
_PAIR = (58, 61, 68)
"""Behind a target and its references."""
_RIM = 2
_BRIGHT = (232, 234, 237)
_DIM = (160, 165, 172)
_MASKED = (200, 0, 200)


def contact_sheet(dataset: Dataset, limit: int = 48, progress: Progress = silent) -> Image.Image:
    """Up to `limit` items with name, shape and caption, each after its references. What a mask takes out is tinted."""
    span = 1 + max((len(item.references) for item in dataset.items), default=0)
    items = _sample(dataset.items, max(1, min(limit, 2 * limit // span)))
    columns = max(math.ceil(_MIN_COLUMNS / span), min(len(items), math.ceil(math.sqrt(len(items) * 4 / 3 / span))))
    sheet = Image.new(
        "RGB", (columns * span * _WIDTH + _GAP, math.ceil(len(items) / columns) * _HEIGHT + _HEADER), _BACKGROUND
    )
    draw, letters = ImageDraw.Draw(sheet), Lettering(12)
    title = f"{len(items)} of {counted(len(dataset.items), 'item')}, as trained on"
    letters.draw(draw, (_GAP, _GAP - 2), [title], _BRIGHT)

    thumbnails: dict[int, list[Image.Image]] = {}

    def render(index: int, _: Callable[[], None]) -> None:
        thumbnails[index] = [_thumbnail(each) for each in (*reference_items(items[index]), items[index])]

    for_each(range(len(items)), render, "Drawing the contact sheet", progress)
    for index, item in enumerate(items):
        left, top = _GAP + index % columns * span * _WIDTH, _HEADER + index // columns * _HEIGHT
        if item.references:
            right = left + len(item.references) * _WIDTH + _CELL
            draw.rectangle((left - _RIM, top - _RIM, right + _RIM - 1, top + _HEIGHT - _GAP - _RIM), _PAIR)
        for image, lines in zip(thumbnails[index], _labels(item), strict=True):
            sheet.paste(image, (left + (_CELL - image.width) // 2, top + (_CELL - image.height) // 2))
            for row, text in enumerate(lines):
                corner = left, top + _CELL + 4 + row * _LINE
                letters.draw(draw, corner, letters.lines(text[:200], _CELL), _DIM if row else _BRIGHT)
            left += _WIDTH
    return sheet


def save_sheet(dataset: Dataset, path: Path, progress: Progress = silent) -> None:
    """Replaces no picture, caption or config."""
    real = ANYWHERE.check(path)
    if real.is_file() and (suffix_of(real.name) != ".png" or real in map(ANYWHERE.check, files_read(dataset))):
        raise KilnError(f"{path} is one of the dataset's files, or is no PNG: give the sheet another name.")
    save_png(path, contact_sheet(dataset, progress=progress))


def is_sheet(path: Path, size: Size) -> bool:
    """Known by its grid and its margin, which last when ComfyUI saves it."""
    if size[0] % _WIDTH != _GAP or size[1] % _HEIGHT != _HEADER:
        return False
    image = open_picture(path)
    return image.crop((0, 0, _GAP // 2, image.height)).getcolors(1) == [(_GAP // 2 * image.height, _BACKGROUND)]


def _sample(items: Sequence[Item], limit: int) -> list[Item]:
    """Regularisation pictures come last, and get few cells."""
    concept = [item for item in items if not item.regularisation]
    others = _spread([item for item in items if item.regularisation], limit // _CELLS_PER_REGULARISATION)
    return _spread(concept, limit - len(others)) + others


def _spread(items: Sequence[Item], limit: int) -> list[Item]:
    """One item of every shape, then of every concept, while there is room. The rest are spread evenly."""
    shapes = {(item.bucket, item.frames): index for index, item in enumerate(items)}
    concepts = {item.subset: index for index, item in enumerate(items)}
    chosen = set(list(dict.fromkeys([*shapes.values(), *concepts.values()]))[:limit])
    others = [index for index in range(len(items)) if index not in chosen]
    room = min(limit - len(chosen), len(others))
    chosen.update(others[step * len(others) // room] for step in range(room))
    return [items[index] for index in sorted(chosen)]


def _thumbnail(item: Item) -> Image.Image:
    image, mask = first_frame(item), load_mask(item)
    if mask is not None:
        tinted = Image.blend(image, Image.new("RGB", image.size, _MASKED), 0.6)
        image = Image.composite(image, tinted, Image.fromarray(mask))
    scale = _CELL / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def _labels(item: Item) -> Iterator[tuple[str, ...]]:
    for number, each in enumerate(item.references, 1):
        yield f"{each.path.parent.name}/{each.path.name}", f"{shape_label(each.bucket, 1)}, reference {number}"
    yield item.path.name, _details(item), item.caption or "(no caption)"


def _details(item: Item) -> str:
    parts = (
        shape_label(item.bucket, item.frames) + (f" from {item.start}" if item.start else ""),
        f"{item.repeats} repeats" if item.repeats > 1 else "",
        "validation" if item.validation else "",
        "reg" if item.regularisation else "",
    )
    return ", ".join(part for part in parts if part)
