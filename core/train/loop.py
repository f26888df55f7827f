"""A training run from start to end, as a stream of events. The node and the command line only display them."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, dataclass, replace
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
from .loader import BatchLoader, SeededBatch
from .notes import describe_outcome, describe_previews, describe_resuming, describe_trainer
from .objective import in_range
from .plan import RunPlan, fitted_to_memory
from .previews import Previews
from .ranks import Ranks
from .run.best import settle_best
from .run.claim import claim
from .run.events import Event
from .run.folder import Run
from .run.high_loss import CAPTIONS
from .run.lock import locked
from .run.manifest import recorded_order
from .run.metadata import describe_run
from .run.meter import ThroughputMeter
from .run.state import foreign_state
from .run.tensorboard import TensorBoardLogger
from .run.writer import RunWriter
from .steering import Steering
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
    cache = _in_the_runs_order(cache, run, ranks)
    loader = BatchLoader(cache, settings, model.encoders.media, model.device)
    model, settings = fitted_to_memory(model, plan, loader, report)
    describe_previews(settings, report)
    with ExitStack() as stack:
        held, record, standing = None, {}, None
        if ranks.is_main:
            held = stack.enter_context(locked(run))
            record = claim(run, plan.record(), plan.model, cache, report)
            standing = _rewind(run, settings, loader, report)
        first, due, finished = ranks.gather(standing)[0]
        if finished:
            length = "epochs" if settings.epochs else "steps"
            report.note(f"The run had already reached step {first}: raise the {length} to train on.")
            if ranks.is_main:
                describe_outcome(model, run, loader, report)
            return

        if steering and held:
            stack.enter_context(steering.serving(record["id"], bool(settings.preview_prompts)))
        previews = None
        if ranks.is_main and settings.preview_prompts:
            previews = Previews(model, cache, settings)
            previews.encode(partial(progress, "Encoding preview prompts", 0, 1))
        adapter = Adapter(plan.layers, settings, model.device)
        network = stack.enter_context(model.load(adapter, settings, progress, report))
        logged = [event for event in run.events() if event["event"] == CHOICES] if held else []
        choices = Choices(network, ranks.gather(logged)[0])
        if plan.start and not first:  # Before the trainer, whose average starts from these weights.
            load_start(adapter, plan.start)
            report.note(f"Started from {plan.start.path.name}.")
            report.notes += plan.start.warnings(plan.start.path.name)
        trainer = Trainer(network, adapter, settings, ranks)
        stack.callback(trainer.release)
        if held:
            held.require_in_place()
        if first:
            _restore(trainer, run, first)
            report.note(f"Continued from step {first}.")
        if first < settings.steps:
            network.check_gradients(loader.smallest(), in_range(0.5, settings), report)
        describe_trainer(trainer, loader, report)
        writer = None
        if held:
            board = stack.enter_context(closing(TensorBoardLogger(run, first, report)))
            metadata = describe_run(model, cache, settings, run.folder.name, record["started"])
            writer = RunWriter(held, record["id"], trainer, board, metadata, loader.batches_per_epoch, report)
        yield from _StepLoop(run, trainer, loader, choices, writer, previews, report, progress).events(DueTasks(*due))
        if held:
            held.require_in_place()
            describe_outcome(model, run, loader, report)


@dataclass(frozen=True)
class DueTasks:
    """Between two steps."""

    validate: bool
    checkpoint: bool
    previews: tuple[int, ...]
    """Numbers of prompts."""

    def __bool__(self) -> bool:
        return self.validate or self.checkpoint or bool(self.previews)


def due_at(step: int, settings: TrainSettings, held_out: bool, logged: Iterable[Event] = ()) -> DueTasks:
    """Less what is `logged`, so that a run that was stopped among its tasks catches up on them."""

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
        yield self._log("end", outcome="finished")

    def _steps(self) -> Iterator[Event]:
        trainer, settings, ranks = self.trainer, self.trainer.settings, self.trainer.ranks
        meter = ThroughputMeter(trainer.network.device)
        batches = settings.accumulation
        if trainer.step < settings.steps:
            self._try_out()
        positions = range(trainer.step * batches + ranks.rank, settings.steps * batches, ranks.count)
        with closing(prefetched(self.loader.draw, positions, ahead=2)) as draws:
            while trainer.step < settings.steps:
                yield self._step(self._cancellable(islice(draws, batches // ranks.count)), meter)
                yield from self._tasks(due_at(trainer.step, settings, bool(self.loader.held_out)))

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
            pace = meter.figures(time.perf_counter() - began, trainer.settings.steps - trainer.step)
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
        if writer and (due.checkpoint or writer.saved < trainer.step == trainer.settings.steps):
            yield writer.save(checkpoint=due.checkpoint)
        if writer and self.previews:
            for number in due.previews:
                with trainer.evaluating():
                    event = self.previews.make(number, trainer.network, self.run, trainer.step, self._tick)
                if "reason" in event:
                    self.report.note(f"A preview failed, and training went on. {event['reason']}")
                yield writer.log(event)
        if trainer.settings.check_captions and (due.checkpoint or trainer.step == trainer.settings.steps):
            logged = self.run.events() if writer else []
            if ratios := check_captions(trainer, self.loader, logged, self._tick):
                yield self._log(CAPTIONS, ratios=ratios)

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


def _in_the_runs_order(cache: Cache, run: Run, ranks: Ranks) -> Cache:
    """Renaming files changes their order, and with it every batch. A run goes on in the order that it began with."""
    order = None
    if ranks.is_main and (record := run.recorded()) and record["data"] != cache.digest and run.work():
        order = recorded_order(run, cache)
    order = ranks.gather(order)[0]
    return replace(cache, entries=tuple(cache.entries[place] for place in order)) if order else cache


def _rewind(
    run: Run, settings: TrainSettings, loader: BatchLoader, report: Report
) -> tuple[int, tuple[object, ...], bool]:
    """The step to go on from, the tasks still due there, and whether nothing at all is left to do."""
    first = run.saved_step()
    settle_best(run, report)  # While the log still has the steps that were never saved.
    events = run.rewind(first)
    describe_resuming(run, first, events, settings, report)
    due = due_at(first, settings, bool(loader.held_out), events)
    return first, astuple(due), first == settings.steps and not due and run.lora_is_current()


def _restore(trainer: Trainer, run: Run, step: int) -> None:
    state = run.state() if trainer.ranks.is_main else None
    tensors = trainer.ranks.share(state.read() if state else {})
    if not trainer.fits(tensors):
        raise foreign_state(run.state_file)
    trainer.restore(step, tensors)
