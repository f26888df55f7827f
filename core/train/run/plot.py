"""A run's pictures that are not samples."""

from collections.abc import Sequence

from PIL import Image

from ...media.charts import Series, chart, labelled_rows
from .events import CHANGE, Event


def loss_plot(events: Sequence[Event], size: tuple[int, int] = (640, 320)) -> Image.Image:
    losses = [(event["step"], event["loss"]) for event in events if event.get("event") == "step"]
    held_out = [(event["step"], event["validation_loss"]) for event in events if event.get("event") == "validation"]
    window, total, smoothed = max(1, len(losses) // 15), 0.0, []
    for place, (step, loss) in enumerate(losses):
        total += loss - (losses[place - window][1] if place >= window else 0)
        smoothed.append((step, total / min(place + 1, window)))
    series = [
        Series("loss", losses, "#c5d3ea"),
        Series(f"mean of {window}", smoothed, "#1f4fa3"),
        Series("validation", held_out, "#d9731a", dots=True),
    ]
    changes = [event for event in events if event.get("event") == CHANGE and event["step"]]
    marks = {event["step"]: "fork" if event.get("how") == "fork" else "change" for event in changes}
    return chart("Training loss", "step", series, size, list(marks.items()))


def notice(text: str) -> Image.Image:
    """Stands where an output has to hold a picture and there is none."""
    return labelled_rows([(text, [Image.new("RGB", (1, 1), "white")])])
