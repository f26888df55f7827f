"""A training run from start to end, as a stream of events. The node and the command line only display them."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import astuple
from functools import partial

import torch

from ..cache.index import Cache
from ..devices import dtype_name
from ..errors import KilnError
from ..model.model import Model
from ..progress import Progress, silent
from ..report import Report
from ..settings.train import TrainSettings
from ..weights.factors import TITLES
from .adapter.adapter import attached
from .adapter.start import load_start
from .chores import DueTasks, due_at
from .fitting import fitted_to_memory
from .loader import BatchLoader
from .plan import plan_run
from .previews import Previews
from .ranks import Ranks
from .run.folder import Event, Run, best_validation
from .run.metadata import describe_run
from .run.tensorboard import TensorBoardLogger
from .run.writer import RunWriter
from .session import Session
from .trainer import Trainer


def train(
    model: Model,
    cache: Cache,
    settings: TrainSettings,
    run: Run,
    device: torch.device,
    report: Report,
    progress: Progress = silent,
    ranks: Ranks | None = None,
) -> Generator[Event, None, None]:
    """Starts or continues `run`. However it ends, even by closing the generator, the last finished step is saved.

    Of several ranks only the first touches `run`.
    """
    ranks = ranks or Ranks()
    plan = plan_run(model, settings, ranks.count)
    settings = plan.settings
    if cache.settings.start_frames != (settings.task == "image-to-video"):
        raise KilnError(f"The cache in {cache.store.folder} was not built for the task {settings.task}: build it so.")
    if len(set(ranks.gather(plan.digest(cache.digest)))) > 1:
        raise KilnError("The ranks have different data, models or settings: give every machine the same ones.")
    loader = BatchLoader(cache, settings, device)
    model, settings = fitted_to_memory(model, settings, loader, device, report)
    with ExitStack() as stack:
        started, standing = "", None
        if ranks.is_main:
            stack.enter_context(run.locked())
            started = run.claim(plan.record(), plan.model, cache.digest)
            standing = _rewind(run, settings, loader)
        first, due, finished = ranks.gather(standing)[0]
        if finished:
            report.note(f"The run had already reached step {first}: raise the steps to train on.")
            _note_best(report, run, ranks)
            return

        previews = None
        if ranks.is_main and settings.preview_prompts:
            previews = Previews(model, cache, settings, device)
            previews.encode(partial(progress, "Encoding preview prompts", 0, 1))
        loaded = stack.enter_context(
            model.use(model.family.denoiser_roles, device, progress, report=report, training=True)
        )
        adapter = stack.enter_context(attached(model.family, loaded.nets["dit"], settings, device))
        denoiser = model.family.denoiser(loaded, report, checkpointing=settings.gradient_checkpointing)
        trainer = Trainer(denoiser, adapter, settings, ranks)
        stack.callback(trainer.release)
        if first:
            trainer.restore(first, ranks.share(run.read_state() if ranks.is_main else {}))
            report.note(f"Continued from step {first}.")
        elif plan.start:
            load_start(adapter, plan.start)
            report.note(f"Started from {plan.start.path.name}.")
        _describe(report, model, trainer, loader)
        writer = None
        if ranks.is_main:
            board = stack.enter_context(closing(TensorBoardLogger(run, first, report)))
            metadata = describe_run(model, cache, settings, run.folder.name, started)
            writer = RunWriter(run, trainer, board, metadata, loader.batches_per_epoch)
        yield from Session(run, trainer, loader, writer, previews, report, progress).events(DueTasks(*due))
        _note_best(report, run, ranks)


def _rewind(run: Run, settings: TrainSettings, loader: BatchLoader) -> tuple[int, tuple[object, ...], bool]:
    """The step to go on from, the chores still due there, and whether nothing at all is left to do."""
    first = run.saved_step()
    run.rewind(first)
    due = due_at(first, settings, bool(loader.held_out), run.events())
    return first, astuple(due), first == settings.steps and not due and run.lora_is_current()


def _note_best(report: Report, run: Run, ranks: Ranks) -> None:
    if ranks.is_main and (best := best_validation(run.events())):
        report.note(f"{run.best.name} is step {best['step']}, with a validation loss of {best['validation_loss']:.4f}.")


def _describe(report: Report, model: Model, trainer: Trainer, loader: BatchLoader) -> None:
    loaded, settings, adapter = trainer.denoiser.loaded, trainer.settings, trainer.adapter
    values = sum(parameter.numel() for parameter in adapter.parameters.values())
    report.engaged["adapter"] = (
        f"{TITLES[adapter.kind]} of rank {adapter.rank} and alpha {adapter.alpha:g}, "
        f"{values:,} values on {len(adapter.layers)} layers"
    )
    report.engaged["optimizer"] = f"{settings.optimizer} at {settings.learning_rate:g}"
    report.engaged["precision"] = f"{dtype_name(loaded.dtype)} on {loaded.device}, LoRA and loss in fp32"
    if trainer.ranks.count > 1:
        report.engaged["data parallel"] = f"{trainer.ranks.count} ranks share {settings.accumulation} batches a step"
    if settings.gradient_checkpointing:
        report.engaged["gradient checkpointing"] = "per block"
    if loader.pinned:
        report.engaged["pinned memory"] = "batches are copied without blocking"
    elif settings.pin_memory:
        report.not_engaged["pinned memory"] = "it needs CUDA"
    if settings.validate_every and not loader.held_out:
        report.not_engaged["validation"] = "the dataset holds nothing out: give it a validation split"
    for lora in model.loras:
        report.note(f"Trained on top of {lora.path.name}, which the new LoRA does not contain: use the two together.")
