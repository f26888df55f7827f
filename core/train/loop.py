"""A training run from start to end, as a stream of events. The node and the command line only display them."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice

import torch

from ..cache.index import Cache
from ..errors import KilnError
from ..families.model import Model
from ..families.precision import dtype_name
from ..files import write_bytes
from ..prefetch import prefetched
from ..progress import Progress, silent
from ..report import Report
from .adapter import attached
from .feed import Draw, Feed
from .metadata import describe_run, lora_bytes
from .objective import learning_rate
from .run import Event, Run
from .settings import TrainSettings
from .trainer import Trainer

MAX_BAD_STEPS = 5
"""So many non-finite steps in a row end the run."""


def train(
    model: Model,
    cache: Cache,
    settings: TrainSettings,
    run: Run,
    device: torch.device,
    report: Report,
    progress: Progress = silent,
) -> Generator[Event, None, None]:
    """Starts or continues `run`. However it ends, even by closing the generator, the last finished step is saved."""
    model.family.require_training()
    if cache.settings.start_frames != (settings.task == "image-to-video"):
        raise ValueError(f"The cache was not built for the task {settings.task}.")
    settings, roles = settings.filled(model.defaults), model.family.denoiser_roles
    model.check(roles)
    feed = Feed(cache, settings, device)
    with ExitStack() as stack:
        stack.enter_context(run.locked())
        started = run.claim(settings, {"name": model.name, "identity": model.identity(roles)}, cache.digest)
        first = run.saved_step()
        run.rewind(first)
        if first == settings.steps and run.lora.exists():
            report.note(f"The run had already reached step {first}: raise the steps to train on.")
            return
        loaded = stack.enter_context(model.use(roles, device, progress))
        adapter = stack.enter_context(attached(model.family, loaded.nets["dit"], settings, device))
        denoiser = model.family.denoiser(loaded, report, checkpointing=settings.gradient_checkpointing)
        trainer = Trainer(denoiser, adapter, settings)
        if first:
            trainer.restore(first, run.read_state())
            report.note(f"Continued from step {first}.")
        _describe(report, trainer, feed)
        session = _Session(run, trainer, feed, describe_run(model, cache, settings, run.folder.name, started), report)
        try:
            yield from session.events(progress)
        finally:
            if trainer.consistent and (trainer.step > session.saved or (trainer.step and not run.lora.exists())):
                session.save(keep=False)


class _Session:
    """The stretch of a run that one call covers."""

    def __init__(self, run: Run, trainer: Trainer, feed: Feed, metadata: dict[str, str], report: Report) -> None:
        self.run, self.trainer, self.feed, self.metadata, self.report = run, trainer, feed, metadata, report
        self.settings = trainer.settings
        self.saved = trainer.step
        self.bad_steps = 0

    def events(self, progress: Progress) -> Iterator[Event]:
        settings, trainer = self.settings, self.trainer
        positions = range(trainer.step * settings.accumulation, settings.steps * settings.accumulation)
        with closing(prefetched(self.feed.draw, positions, ahead=2)) as draws:

            def cancellable(draws: Iterator[Draw]) -> Iterator[Draw]:
                for draw in draws:
                    progress("Training", trainer.step, settings.steps)
                    yield draw

            while trainer.step < settings.steps:
                yield self._step(cancellable(islice(draws, settings.accumulation)))
                due = settings.save_every and trainer.step % settings.save_every == 0
                if due or trainer.step == settings.steps:
                    if self.feed.held_out and math.isfinite(
                        loss := trainer.validate(cancellable(self.feed.validation()))
                    ):
                        yield self.run.log({"event": "validation", "step": trainer.step, "validation_loss": loss})
                    yield self.save(keep=bool(due))

    def _step(self, draws: Iterator[Draw]) -> Event:
        began, rate = time.perf_counter(), learning_rate(self.settings, self.trainer.step)
        outcome = self.trainer.advance(draws)
        step = self.trainer.step
        if not outcome.suspects:
            self.bad_steps = 0
            figures = {"loss": outcome.loss, "learning_rate": rate, "gradient_norm": outcome.gradient_norm}
            seconds = round(time.perf_counter() - began, 4)
            return self.run.log({"event": "step", "step": step, **figures, "epoch": outcome.epoch, "seconds": seconds})
        names = [path.name for path in dict.fromkeys(outcome.suspects)]
        event = self.run.log({"event": "skipped", "step": step, "items": names})
        self.report.note(f"Skipped a step whose loss or gradient was not finite, on {', '.join(names)}.")
        self.bad_steps += 1
        if self.bad_steps >= min(MAX_BAD_STEPS, self.settings.steps):
            raise KilnError(
                f"The loss was not finite for {self.bad_steps} steps in a row, up to step {step} on "
                f"{', '.join(names)}: lower the learning rate or use fp32 in a new run, and check the model file."
            )
        return event

    def save(self, *, keep: bool) -> Event:
        """The state goes last, so that it never claims a step whose LoRA is missing."""
        step, tensors = self.trainer.step, self.trainer.adapter.export()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            self.saved = step
            raise KilnError(
                f"The LoRA overflowed by step {step} and was not saved: lower the learning rate in a new run."
            )
        epoch = step * self.settings.accumulation // self.feed.batches_per_epoch
        data = lora_bytes(tensors, self.metadata | {"ss_steps": str(step), "ss_epoch": str(epoch)})
        files = [self.run.checkpoint(step), self.run.lora] if keep else [self.run.lora]
        for file in files:
            write_bytes(file, data)
        self.run.write_state(step, self.trainer.state())
        self.saved = step
        return self.run.log({"event": "saved", "step": step, "file": files[0].relative_to(self.run.folder).as_posix()})


def _describe(report: Report, trainer: Trainer, feed: Feed) -> None:
    loaded, settings = trainer.denoiser.loaded, trainer.settings
    report.engaged["precision"] = f"{dtype_name(loaded.dtype)} on {loaded.device}, LoRA and loss in fp32"
    if settings.gradient_checkpointing:
        report.engaged["gradient checkpointing"] = "per block"
    if feed.pinned:
        report.engaged["pinned memory"] = "batches are copied without blocking"
    elif settings.pin_memory:
        report.not_engaged["pinned memory"] = "it needs CUDA"
