"""What is due between two steps."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..settings.train import TrainSettings
from .run.folder import Event


@dataclass(frozen=True)
class DueTasks:
    validate: bool
    checkpoint: bool
    previews: tuple[int, ...]
    """Numbers of prompts."""

    def __bool__(self) -> bool:
        return self.validate or self.checkpoint or bool(self.previews)


def due_at(step: int, settings: TrainSettings, held_out: bool, logged: Iterable[Event] = ()) -> DueTasks:
    """Less what is `logged`, so that a run that was stopped among its chores catches up on them."""

    def due(every: int) -> bool:
        every = every or settings.save_every
        return step in (0, settings.steps) or bool(every and step % every == 0)

    done = [event for event in logged if event["step"] == step]
    shown = {(event.get("number"), event.get("prompt")) for event in done if event["event"] == "preview"}
    prompts = enumerate(settings.preview_prompts if due(settings.preview_every) else ())
    periodic = bool(step and settings.save_every and step % settings.save_every == 0)
    return DueTasks(
        held_out and due(settings.validate_every) and not any(event["event"] == "validation" for event in done),
        periodic and not any(event.get("checkpoint") for event in done),
        tuple(number for number, prompt in prompts if (number, prompt) not in shown),
    )
