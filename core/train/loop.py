"""A training run from start to end, as a stream of events. The node and the command line only display them."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ..cache.index import Cache
from ..errors import KilnError
from ..progress import Progress, silent
from ..report import Report
from ..settings.train import TrainSettings
from ..threads import prefetched
from .adapter.adapter import Adapter
from .adapter.start import load_start
from .caption_check import check_captions
from .choices import CHOICES, Choices
from .due import DueTasks, due_at
from .loader import BatchLoader, SeededBatch
from .notes import describe_outcome, describe_previews, describe_trainer
from .objective import in_range
from .plan import RunPlan, fitted_to_memory
from .previews import Previews
from .ranks import Ranks
from .resuming import Standing, in_the_runs_order, restore, rewind, starting_lora
from .run.changes import Asked
from .run.claim import claim
from .run.events import Event
from .run.folder import Run
from .run.high_loss import CAPTIONS
from .run.lock import locked
from .run.metadata import describe_run
from .run.meter import ThroughputMeter
from .run.tensorboard import TensorBoardLogger
from .run.writer import RunWriter
from .steering import FINISH, Steering
from .trainable import Trainable
from .trainer import Trainer

MAX_BAD_STEPS = 5
"""So many non-finite steps in a row end the run."""


def train(
    model: Trainable,
    plan: RunPlan,
    cache: Cache,
    run: Run,
    report: Report,
    progress: Progress = silent,
    ranks: Ranks | None = None,
    steering: Steering | None = None,
) -> Generator[Event, None, None]:
    """Starts or continues `run`. However it ends, even by closing the generator, the last finished step is saved.

    Of several ranks only the first touches `run`.
    """
    ranks = ranks or Ranks()
    plan = plan.counted(cache)
    settings = plan.settings
    if cache.settings.start_frames != (settings.task == "image-to-video"):
        raise KilnError(f"The cache in {cache.store.folder} was not built for the task {settings.task}: build it so.")
    if len(set(ranks.gather(plan.digest(cache.digest)))) > 1:
        raise KilnError("The ranks have different data, models or settings: give every machine the same ones.")
    cache = in_the_runs_order(cache, run, ranks)
    loader = BatchLoader(cache, settings, model.encoders.media, model.device)
    model, settings = fitted_to_memory(model, plan, loader, report)
    describe_previews(settings, report)
    with ExitStack() as stack:
        held, record, found = None, {}, None
        if ranks.is_main:
            held = stack.enter_context(locked(run))
            record = claim(run, Asked(plan.record(), plan.model, cache), settings.on_change, plan.fork, report)
            found = rewind(run, record, settings, bool(loader.held_out), report)
        standing = Standing(*ranks.gather(found)[0])
        first = standing.first
        if standing.finished:
            report.note(_nothing_left(first, settings))
            if ranks.is_main:
                describe_outcome(model, run, loader, report)
            return

        if steering and held:
            stack.enter_context(steering.serving(record["id"], bool(settings.preview_prompts)))
        yield from standing.marks  # Before the model loads, so that whoever meant another choice can cancel.
        previews = None
        if ranks.is_main and settings.preview_prompts:
            previews = Previews(model, cache, settings)
            previews.encode(partial(progress, "Encoding preview prompts", 0, 1))
        adapter = Adapter(plan.layers, settings, model.device)
        network = stack.enter_context(model.load(adapter, settings, progress, report))
        logged = [event for event in run.events() if event["event"] == CHOICES] if held else []
        choices = Choices(network, ranks.gather(logged)[0])
        if start := starting_lora(plan, standing, report):
            load_start(adapter, start)  # Before the trainer, whose average starts from these weights.
        trainer = Trainer(network, adapter, settings, ranks)
        stack.callback(trainer.release)
        if held:
            held.require_in_place()
        trainer.step = first
        if standing.has_state:
            restore(trainer, run, first)
        if first:
            report.note(f"Continued from step {first}.")
        if first < standing.last:
            network.check_gradients(loader.smallest(), in_range(0.5, settings), report)
        describe_trainer(trainer, loader, report)
        writer = None
        if held:
            board = stack.enter_context(closing(TensorBoardLogger(run, first, report)))
            metadata = describe_run(model, cache, settings, run.folder.name, record["started"])
            writer = RunWriter(held, record["id"], trainer, board, metadata, loader.batches_per_epoch, report)
        steps = _StepLoop(run, trainer, loader, choices, writer, previews, report, progress, steering, standing.last)
        yield from steps.events(DueTasks(*standing.due))
        if held:
            held.require_in_place()
            describe_outcome(model, run, loader, report)


def _nothing_left(step: int, settings: TrainSettings) -> str:
    length = "epochs" if settings.epochs else "steps"
    if step < settings.steps:
        return f"The run was finished early, at step {step} of {settings.steps}: change the {length} to train on."
    return f"The run had already reached step {step}: raise the {length} to train on."


@dataclass
class _StepLoop:
    """The stretch of a run that one call covers: steps, the tasks between them, and stopping."""

    run: Run
    trainer: Trainer
    loader: BatchLoader
    choices: Choices
    writer: RunWriter | None
    previews: Previews | None
    """Both are None on the ranks that don't write."""
    report: Report
    progress: Progress
    steering: Steering | None
    last: int
    """The step to end at."""

    def events(self, overdue: DueTasks) -> Generator[Event, None, None]:
        """However it ends, the last finished step is saved."""
        trainer = self.trainer
        try:
            yield self._log("start", steps=trainer.settings.steps, ranks=trainer.ranks.count)
            yield from self._tasks(overdue)
            yield from self._steps()
        except BaseException as stop:
            last_words = self._wind_up(stop)
            if not isinstance(stop, GeneratorExit):
                yield from last_words
            raise
        if self.last < trainer.settings.steps:
            self.report.note(_nothing_left(self.last, trainer.settings))
            yield self._log("end", outcome="finished", early=True)
        else:
            yield self._log("end", outcome="finished")

    def _steps(self) -> Iterator[Event]:
        trainer, settings, ranks = self.trainer, self.trainer.settings, self.trainer.ranks
        meter = ThroughputMeter(trainer.network.device)
        batches = settings.accumulation
        if trainer.step < self.last:
            self._try_out()
        positions = range(trainer.step * batches + ranks.rank, self.last * batches, ranks.count)
        with closing(prefetched(self.loader.draw, positions, ahead=2)) as draws:
            while trainer.step < self.last:
                yield self._step(self._cancellable(islice(draws, batches // ranks.count)), meter)
                yield from self._tasks(self._due())

    def _due(self) -> DueTasks:
        """After a step, by the settings and by what the user has asked for meanwhile."""
        trainer, settings = self.trainer, self.trainer.settings
        asked = trainer.ranks.gather(self.steering.take())[0] if self.steering else []
        if FINISH in asked and trainer.step < self.last:
            self.last = trainer.step
            if self.writer:
                self.writer.finish_here()
        return due_at(trainer.step, self.last, settings, bool(self.loader.held_out)).and_asked(asked, settings)

    def _try_out(self) -> None:
        """On the largest batch, so that the run is out of memory now if it ever will be."""
        trainer, draws = self.trainer, list(self.loader.largest())

        def one_pass() -> None:
            trainer.probe_memory(self._cancellable(draws or [self.loader.draw(0)]))

        if choices := self.choices.make(one_pass):
            self._log(CHOICES, **choices)
        else:
            trainer.probe_memory(self._cancellable(draws))

    def _step(self, draws: Iterator[SeededBatch], meter: ThroughputMeter) -> Event:
        trainer, began = self.trainer, time.perf_counter()
        result = trainer.train_step(draws)
        if not result.suspects:
            figures = {name: getattr(result, name) for name in ("loss", "learning_rate", "gradient_norm", "epoch")}
            figures["losses"] = list(map(list, result.items))
            if result.preservation_loss is not None:
                figures["preservation_loss"] = result.preservation_loss
            pace = meter.figures(time.perf_counter() - began, self.last - trainer.step)
            return self._log("step", **figures, **pace)
        names = [path.name for path in dict.fromkeys(result.suspects)]
        if trainer.bad_steps >= min(MAX_BAD_STEPS, trainer.settings.steps):
            message = (
                f"The loss was not finite for {trainer.bad_steps} steps in a row, up to step {trainer.step} on "
                f"{', '.join(names)}: lower the learning rate or use fp32 in a new run, and check the model file."
            )
            trainer.undo_skipped_step()  # Or else starting again and again would skip its way to the end.
            raise KilnError(message)
        self.report.note(f"Skipped a step whose loss or gradient was not finite, on {', '.join(names)}.")
        return self._log("skipped", items=names)

    def _tasks(self, due: DueTasks) -> Iterator[Event]:
        trainer, writer = self.trainer, self.writer
        if due.validate:
            loss = trainer.validate(
                self._cancellable(self.loader.validation((trainer.ranks.rank, trainer.ranks.count)))
            )
            if not math.isfinite(loss):
                self.report.note(f"The validation loss at step {trainer.step} was not finite.")
            elif writer:
                yield writer.validated(loss)
        if writer and (due.checkpoint or writer.saved < trainer.step == self.last):
            yield writer.save(checkpoint=due.checkpoint, asked=due.asked)
        if writer and self.previews:
            for number in due.previews:
                with trainer.evaluating():
                    event = self.previews.make(number, trainer.network, self.run, trainer.step, self._tick)
                if "reason" in event:
                    self.report.note(f"A preview failed, and training went on. {event['reason']}")
                yield writer.log(event)
        if trainer.settings.check_captions and (due.checkpoint or trainer.step == self.last):
            logged = self.run.events() if writer else []
            if ratios := check_captions(trainer, self.loader, logged, self._tick):
                yield self._log(CAPTIONS, ratios=ratios)

    def _wind_up(self, stop: BaseException) -> list[Event]:
        trainer, writer, events = self.trainer, self.writer, []
        if writer and trainer.consistent and trainer.step > max(writer.saved, trainer.bad_steps):
            try:
                events.append(writer.save(checkpoint=False, stopping=True))
            except KilnError:
                if not isinstance(stop, KilnError):  # Which would be the first cause, and the one to show.
                    raise
        with suppress(KilnError):
            events.append(self._log("end", outcome="failed" if isinstance(stop, Exception) else "cancelled"))
        return events

    def _tick(self) -> None:
        if self.writer:
            self.writer.held.require_in_place()
        self.progress("Training", self.trainer.step, self.trainer.settings.steps)

    def _cancellable(self, draws: Iterable[SeededBatch]) -> Iterator[SeededBatch]:
        for draw in draws:
            self._tick()
            yield draw

    def _log(self, kind: str, **fields: object) -> Event:
        event = {"event": kind, "step": self.trainer.step, **fields}
        return self.writer.log(event) if self.writer else event
