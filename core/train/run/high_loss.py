"""The pictures whose loss is far above the rest at equal noise, from a run's log.

A detailed picture has a high loss under any caption, and a LoRA soon learns a wrong caption by heart. So the steps'
losses mostly say where to look, and `caption_check` says whether the caption is at fault.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...report import Report, one_line
from .events import Event
from .folder import Run
from .item_losses import KEY_LENGTH, ItemLoss
from .records import read_rows

CAPTIONS = "captions"
"""The event of a caption check. Its "ratios" hold, by key, the loss with the caption over the loss without."""
LEVELS = (0.4, 0.5, 0.6, 0.7)
"""Of that check. With less noise a caption matters little, and with more the loss varies too much."""

_MOST_LISTED = 10
_FEWEST_PEERS = 8
_FEWEST_DRAWS = 8
_LATEST_DRAWS = 200_000
_DEVIATIONS = 4
_HARD = math.log(2)
_MARGINS = (0.01, 0.1)
"""The least and the most by which a caption must raise the loss. Between them, the others' spread decides."""


@dataclass(frozen=True)
class HighLoss:
    name: str
    """Within the dataset."""
    ratio: float
    draws: int
    """The losses that it rests on."""
    caption: bool
    """Whether the caption is at fault. `ratio` is then to the loss without it, and otherwise to the others' loss."""
    reason: str


class Excess(NamedTuple):
    """Of an item's log loss over that of its peers, at the same noise level and step."""

    mean: float
    lasting: float
    """The lesser of the earlier and the later half of its draws."""
    draws: int


def high_losses(run: Run, events: Sequence[Event]) -> list[HighLoss]:
    """Wrong captions first, and the worst first. Of the data as it is now."""
    names = {use[:KEY_LENGTH]: name for name, _, use, *_ in read_rows(run.dataset_file)}
    found: dict[str, HighLoss] = {}
    for each in sorted([*_miscaptioned(events, names), *_hard(events, names)], key=lambda f: (not f.caption, -f.ratio)):
        found.setdefault(each.name, each)
    return list(found.values())[:_MOST_LISTED]


def describe_high_losses(run: Run, report: Report) -> None:
    for found in high_losses(run, run.events()):
        report.note(f"High loss on {one_line(found.name)}: {found.reason}")


def caption_ratios(events: Sequence[Event]) -> dict[str, float]:
    return {key: ratio for event in events if event["event"] == CAPTIONS for key, ratio in event["ratios"].items()}


def excesses(events: Sequence[Event]) -> Iterator[dict[str, Excess]]:
    """By key, for each size of item."""
    draws = [(event["step"], ItemLoss(*item)) for event in events for item in event.get("losses", ())]
    sizes = defaultdict(list)
    for step, item in draws[-_LATEST_DRAWS:]:
        if item.loss > 0:
            sizes[item.size].append((item.key, step, item.level, item.loss))
    for rows in sizes.values():
        keys, *columns = zip(*rows, strict=True)
        own = defaultdict(list)
        for key, residual in zip(keys, _residuals(*np.array(columns, float)).tolist(), strict=True):
            own[key].append(residual)
        middle = np.median([np.mean(values) for values in own.values()])
        yield {key: _excess(np.array(values) - middle) for key, values in own.items()}


def _residuals(steps: np.ndarray, levels: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """What is left of the log loss after a smooth fit to the noise level and to the run's progress."""
    time = np.log1p(steps)
    terms = np.column_stack([np.vander(levels - 0.5, 5), time, time * levels])
    return np.log(losses) - terms @ np.linalg.lstsq(terms, np.log(losses), rcond=None)[0]


def _excess(residuals: np.ndarray) -> Excess:
    halves = np.array_split(residuals, min(2, len(residuals)))
    return Excess(float(residuals.mean()), float(min(half.mean() for half in halves)), len(residuals))


def _miscaptioned(events: Sequence[Event], names: dict[str, str]) -> Iterator[HighLoss]:
    """A trigger word that the model doesn't know yet may raise every loss a little, so the others set the bar."""
    if not (ratios := {key: ratio for key, ratio in caption_ratios(events).items() if key in names}):
        return
    logs = np.log(list(ratios.values()))
    enough = len(logs) >= _FEWEST_PEERS
    bar = max(0, np.median(logs)) + (np.clip(_DEVIATIONS * _spread(logs), *_MARGINS) if enough else _MARGINS[1])
    for key, ratio in ratios.items():
        if math.log(ratio) > bar:
            reason = f"{ratio:.2f} times as high with its caption as with none. Check the caption."
            yield HighLoss(names[key], round(ratio, 2), len(LEVELS), True, reason)


def _hard(events: Sequence[Event], names: dict[str, str]) -> Iterator[HighLoss]:
    for peers in excesses(events):
        known = {key: excess for key, excess in peers.items() if key in names and excess.draws >= _FEWEST_DRAWS}
        if len(known) < _FEWEST_PEERS:
            continue
        bar = max(_HARD, _DEVIATIONS * _spread(np.array([excess.mean for excess in known.values()])))
        for key, excess in known.items():
            if excess.mean > bar and excess.lasting > _HARD:
                ratio = math.exp(excess.mean)
                reason = f"{ratio:.1f} times the others' at equal noise. Check that it belongs, and its caption."
                yield HighLoss(names[key], round(ratio, 2), excess.draws, False, reason)


def _spread(values: np.ndarray) -> float:
    """The standard deviation, by the median absolute deviation, which the outliers themselves don't raise."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values))))
