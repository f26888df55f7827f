"""Pictures or clips in labelled rows and columns."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from .labels import Lettering
from .types import CHART_MARK, MARK, Size

Box = tuple[int, int, int, int]
"""Left, top, right, bottom."""

_INK, _DIM, _EMPTY = "#222222", "#666666", "#c8c8c8"
_GAP = 8
_LEAST_WIDTH = 320
_LEAST_LETTERS = 14
_CELL_PER_LETTER = 28
_MOST_LINES = 4


class Grid:
    """The columns' labels are on top, and each row's is above it, where a long prompt has the whole width."""

    def __init__(self, title: str, columns: Sequence[Sequence[str]], rows: Sequence[tuple[str, Size]]) -> None:
        """A column's label is a few short lines. A row has its label and the size of its cells."""
        widest = max(width for _, (width, _) in rows)
        self.lettering = letters = Lettering(max(_LEAST_LETTERS, widest // _CELL_PER_LETTER))
        pitch = _GAP + max(widest, *(letters.width(line) + _GAP for lines in columns for line in lines))
        room = max(_LEAST_WIDTH, len(columns) * pitch - _GAP)
        lefts = [_GAP + column * pitch for column in range(len(columns))]

        heading = letters.lines(title, room, _MOST_LINES)
        texts = [((_GAP, _GAP), heading, _DIM)]
        top = 2 * _GAP + len(heading) * letters.line_height
        texts += [((left, top), list(lines), _INK) for left, lines in zip(lefts, columns, strict=True)]
        top += _GAP + max(map(len, columns)) * letters.line_height
        self.boxes: list[list[Box]] = []
        for label, (width, height) in rows:
            texts.append(((_GAP, top), lines := letters.lines(label, room, _MOST_LINES), _INK))
            top += _GAP // 4 + len(lines) * letters.line_height
            self.boxes.append([(left, top, left + width, top + height) for left in lefts])
            top += height + _GAP

        size = room + 2 * _GAP, top
        self._sheet = Image.new("RGB", (size[0] + size[0] % 2, size[1] + size[1] % 2), "white")  # As H.264 needs.
        self._sheet.info[MARK] = CHART_MARK
        pen = ImageDraw.Draw(self._sheet)
        for text in texts:
            letters.draw(pen, *text)
        for box in (box for row in self.boxes for box in row):
            self._sheet.paste(_EMPTY, box)

    def frames(self, cells: Mapping[tuple[int, int], np.ndarray]) -> Iterator[Image.Image]:
        """`cells` are uint8 [frames, height, width, 3], by row and column. A shorter clip holds its last frame."""
        for number in range(max(map(len, cells.values()))):
            sheet = self._sheet.copy()
            for (row, column), clip in cells.items():
                sheet.paste(Image.fromarray(clip[min(number, len(clip) - 1)]), self.boxes[row][column])
            yield sheet
