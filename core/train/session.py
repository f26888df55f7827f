"""The stretch of a run that one call covers: steps, the chores between them, and stopping."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

from ..errors import KilnError
from ..progress import Progress
from ..report import Report
from ..threads import prefetched
from .chores import DueTasks, due_at
from .loader import BatchLoader, SeededBatch
from .previews import Previews
from .run.folder import Event, Run
from .run.meter import ThroughputMeter
from .run.writer import RunWriter
from .trainer import Trainer

MAX_BAD_STEPS = 5
"""So many non-finite steps in a row end the run."""


@dataclass
class Session:
    run: Run
    trainer: Trainer
    loader: BatchLoader
    writer: RunWriter | None
    previews: Previews | None
    """Both are None on the ranks that don't write."""
    report: Report
    progress: Progress

    def events(self, overdue: DueTasks) -> Generator[Event, None, None]:
        """However it ends, the last finished step is saved."""
        trainer = self.trainer
        try:
            yield self._log("start", steps=trainer.settings.steps, ranks=trainer.ranks.count)
            yield from self._chores(overdue)
            yield from self._steps()
        except BaseException as stop:
            last_words = self._wind_up(stop)
            if not isinstance(stop, GeneratorExit):
                yield from last_words
            raise
        yield self._log("end", outcome="finished")

    def _steps(self) -> Iterator[Event]:
        trainer, settings, ranks = self.trainer, self.trainer.settings, self.trainer.ranks
        meter, batches = ThroughputMeter(trainer.denoiser.loaded.device), settings.accumulation
        if trainer.step < settings.steps:
            trainer.probe_memory(self._cancellable(self.loader.largest()))  # Runs out of memory now, if it ever will.
        positions = range(trainer.step * batches + ranks.rank, settings.steps * batches, ranks.count)
        with closing(prefetched(self.loader.draw, positions, ahead=2)) as draws:
            while trainer.step < settings.steps:
                yield self._step(self._cancellable(islice(draws, batches // ranks.count)), meter)
                yield from self._chores(due_at(trainer.step, settings, bool(self.loader.held_out)))

    def _step(self, draws: Iterator[SeededBatch], meter: ThroughputMeter) -> Event:
        trainer, began = self.trainer, time.perf_counter()
        outcome = trainer.train_step(draws)
        if not outcome.suspects:
            figures = {name: getattr(outcome, name) for name in ("loss", "learning_rate", "gradient_norm", "epoch")}
            pace = meter.figures(time.perf_counter() - began, trainer.settings.steps - trainer.step)
            return self._log("step", **figures, **pace)
        names = [path.name for path in dict.fromkeys(outcome.suspects)]
        if trainer.bad_steps >= min(MAX_BAD_STEPS, trainer.settings.steps):
            message = (
                f"The loss was not finite for {trainer.bad_steps} steps in a row, up to step {trainer.step} on "
                f"{', '.join(names)}: lower the learning rate or use fp32 in a new run, and check the model file."
            )
            trainer.undo_skipped_step()  # Or else starting again and again would skip its way to the end.
            raise KilnError(message)
        self.report.note(f"Skipped a step whose loss or gradient was not finite, on {', '.join(names)}.")
        return self._log("skipped", items=names)

    def _chores(self, chores: DueTasks) -> Iterator[Event]:
        trainer, writer = self.trainer, self.writer
        if chores.validate:
            loss = trainer.validate(
                self._cancellable(self.loader.validation((trainer.ranks.rank, trainer.ranks.count)))
            )
            if not math.isfinite(loss):
                self.report.note(f"The validation loss at step {trainer.step} was not finite.")
            elif writer:
                yield writer.validated(loss)
        if writer and (chores.checkpoint or writer.saved < trainer.step == trainer.settings.steps):
            yield writer.save(checkpoint=chores.checkpoint)
        if writer and self.previews:
            for number in chores.previews:
                with trainer.evaluating():
                    event = self.previews.make(number, trainer.denoiser, self.run, trainer.step, self._tick)
                if "reason" in event:
                    self.report.note(f"A preview failed, and training went on. {event['reason']}")
                yield writer.log(event)

    def _wind_up(self, stop: BaseException) -> list[Event]:
        trainer, writer, events = self.trainer, self.writer, []
        if writer and trainer.consistent and trainer.step > max(writer.saved, trainer.bad_steps):
            try:
                events.append(writer.save(checkpoint=False))
            except KilnError:
                if not isinstance(stop, KilnError):  # Which would be the first cause, and the one to show.
                    raise
        with suppress(KilnError):
            events.append(self._log("end", outcome="failed" if isinstance(stop, Exception) else "cancelled"))
        return events

    def _tick(self) -> None:
        self.progress("Training", self.trainer.step, self.trainer.settings.steps)

    def _cancellable(self, draws: Iterable[SeededBatch]) -> Iterator[SeededBatch]:
        for draw in draws:
            self._tick()
            yield draw

    def _log(self, kind: str, **fields: object) -> Event:
        event = {"event": kind, "step": self.trainer.step, **fields}
        return self.writer.log(event) if self.writer else event
