"""The lines of a run's log."""

import json
from collections.abc import Callable, Sequence
from typing import Any

Event = dict[str, Any]
"""A line of the log. "event" is its kind and "step" the number of finished steps."""

CHANGE = "change"
"""The kind of event that marks where a run was forked, or continued with other settings or data."""

_MOST = 1e39
"""Beyond fp32, and so beyond any figure of a run."""


def _number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MOST


def _count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _text(value: object) -> bool:
    return isinstance(value, str)


def _item_losses(value: object) -> bool:
    kinds = (_text, _text, _number, _number)
    return isinstance(value, list) and all(
        isinstance(row, list)
        and len(row) == len(kinds)
        and all(kind(part) for kind, part in zip(kinds, row, strict=True))
        for row in value
    )


def _ratios(value: Any) -> bool:
    return isinstance(value, dict) and all(_number(ratio) and ratio > 0 for ratio in value.values())


def _pairs(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(pair, list) and len(pair) == 2 for pair in value.values())


_FIELDS: dict[str, Callable[[object], bool]] = {
    **dict.fromkeys(("event", "file", "prompt", "reason", "outcome", "how", "summary", "message", "run"), _text),
    "settings": _pairs,
    **dict.fromkeys(("step", "steps", "number", "epoch"), _count),
    **dict.fromkeys(("loss", "validation_loss", "learning_rate", "steps_per_second", "seconds_left"), _number),
    "losses": _item_losses,
    "ratios": _ratios,
}
_REQUIRED = {
    "start": ("steps",),
    "step": ("loss",),
    "validation": ("validation_loss",),
    "captions": ("ratios",),
    "preview": ("number", "file"),
    "preview_failed": ("number",),
    CHANGE: ("number", "summary", "message", "settings"),
}


def comparable(events: Sequence[Event]) -> Sequence[Event]:
    """Those since validation last came to measure something else."""
    anew = [place for place, event in enumerate(events) if event["event"] == CHANGE and event.get("new_validation")]
    return events[max(anew, default=0) :]


def to_line(event: Event) -> bytes:
    return json.dumps(event, allow_nan=False).encode() + b"\n"


def from_line(line: bytes) -> Event | None:
    """None for a line that is cut short or damaged."""
    try:
        event = json.loads(line)
        to_line(event)  # Refuses NaN and infinity.
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not all(_FIELDS[name](event[name]) for name in event.keys() & _FIELDS):
        return None
    return event if event.keys() >= {"event", "step", *_REQUIRED.get(event.get("event", ""), ())} else None
