"""What is to be done between two steps."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ..settings.train import TrainSettings
from .run.events import CHANGE, Event, comparable
from .steering import PREVIEW, SAVE


@dataclass(frozen=True)
class DueTasks:
    validate: bool
    checkpoint: bool
    previews: tuple[int, ...]
    """Numbers of prompts."""
    asked: bool = False
    """The user wants this checkpoint."""

    def __bool__(self) -> bool:
        return self.validate or self.checkpoint or bool(self.previews)

    def and_asked(self, actions: Collection[str], settings: TrainSettings) -> "DueTasks":
        previews = tuple(range(len(settings.preview_prompts))) if PREVIEW in actions else self.previews
        return replace(self, checkpoint=self.checkpoint or SAVE in actions, previews=previews, asked=SAVE in actions)


def due_at(step: int, last: int, settings: TrainSettings, held_out: bool, logged: Iterable[Event] = ()) -> DueTasks:
    """Less what is `logged`, so that a run that was stopped among its tasks catches up on them."""

    def due(every: int) -> bool:
        every = every or settings.save_every
        return step in (0, last) or bool(every and step % every == 0)

    done = [event for event in logged if event["step"] == step]
    marks = [event for event in done if event["event"] == CHANGE]
    forked = any(mark.get("how") == "fork" for mark in marks)
    needs_baseline = forked or any(mark.get("new_validation") for mark in marks)
    validated = any(event["event"] == "validation" for event in comparable(done))
    periodic = bool(settings.save_every and step % settings.save_every == 0)
    saved = any(event["event"] == "saved" and event.get("checkpoint") for event in done)
    shown = {(event.get("number"), event.get("prompt")) for event in done if event["event"] == "preview"}
    prompts = enumerate(settings.preview_prompts if due(settings.preview_every) else ())
    return DueTasks(
        held_out and (due(settings.validate_every) or needs_baseline) and not validated,
        step > 0 and (periodic or forked) and not saved,
        tuple(number for number, prompt in prompts if (number, prompt) not in shown),
    )
