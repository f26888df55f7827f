"""Where a run stands when it is started again, and putting the trainer there."""

from dataclasses import astuple
from typing import Any, NamedTuple

from torch import Tensor

from ..cache.index import Cache
from ..report import Report
from ..settings.train import TrainSettings
from ..weights.lora import Lora
from .due import due_at
from .notes import describe_resuming
from .plan import RunPlan
from .ranks import Ranks
from .run.best import settle_best
from .run.events import Event
from .run.folder import Run
from .run.manifest import recorded_order, reordered
from .run.state import foreign_state
from .trainer import Trainer


class Standing(NamedTuple):
    """As JSON, for the other ranks."""

    first: int
    """The step to go on from."""
    last: int
    """The step to end at. Short of the settings' if the user has finished the run early."""
    has_state: bool
    """Not in a new run, nor in a fork that has only a checkpoint."""
    due: tuple[Any, ...]
    """The `DueTasks` that are left at the first step."""
    finished: bool
    """Nothing at all is left to do."""
    marks: list[Event]
    """The changes that were made at the first step."""


def in_the_runs_order(cache: Cache, run: Run, ranks: Ranks) -> Cache:
    """Renaming files changes their order, and with it every batch. A run goes on in the order that it began with."""
    order = recorded_order(run, cache) if ranks.is_main and run.recorded() and run.work() else None
    return reordered(cache, ranks.gather(order)[0])


def rewind(run: Run, record: dict[str, Any], settings: TrainSettings, held_out: bool, report: Report) -> Standing:
    saved, origin = run.saved_step(), record.get("origin")
    first = saved or (origin["step"] if origin and settings.fork_from else 0)
    last = record.get("finished_at") or settings.steps
    marks = [mark for mark in record.get("changes", []) if mark["step"] == first]
    logged = run.events()
    if unlogged := [mark for mark in marks if mark not in logged]:
        run.rewrite_log([*logged, *unlogged])
    settle_best(run, report)  # While the log still has the steps that were never saved.
    events = run.rewind(first)
    describe_resuming(run, first, events, settings, report)
    due = due_at(first, last, settings, held_out, events)
    finished = first == last and not due and run.lora_is_current()
    return Standing(first, last, saved > 0, astuple(due), finished, marks)


def starting_lora(plan: RunPlan, standing: Standing, report: Report) -> Lora | None:
    """What the adapter begins as, if there is no state."""
    start = None if standing.has_state else plan.checkpoint or plan.start
    if start and start is plan.start:
        report.note(f"Started from {'/'.join(_telling_parts(start))}.")
        report.notes += start.warnings(start.path.name)
    return start


def _telling_parts(lora: Lora) -> tuple[str, ...]:
    """All runs name their files alike."""
    path = lora.path.absolute()
    return path.relative_to(Run.holding(path).folder.parent).parts


def restore(trainer: Trainer, run: Run, step: int) -> None:
    state = run.state() if trainer.ranks.is_main else None
    tensors = _with_average(trainer.ranks.share(state.read() if state else {}), bool(trainer.settings.ema_decay))
    if not trainer.fits(tensors):
        raise foreign_state(run.state_file)
    trainer.restore(step, tensors)


def _with_average(tensors: dict[str, Tensor], averaged: bool) -> dict[str, Tensor]:
    """An average that a change has turned on starts at the weights, and one that it has turned off is dropped."""
    if not averaged:
        return {key: tensor for key, tensor in tensors.items() if not key.startswith("average/")}
    weights = {key.removeprefix("weight/"): tensor for key, tensor in tensors.items() if key.startswith("weight/")}
    return {f"average/{name}": weight for name, weight in weights.items()} | tensors
