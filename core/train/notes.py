"""What a run's report says of it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from ..cache.index import Cache
from ..devices import dtype_name
from ..report import Report
from ..settings.declaring import filled_in
from ..settings.preview_lines import OPTIONS, PreviewLine
from ..settings.train import TrainSettings
from ..weights.factors import TITLES
from .loader import BatchLoader
from .objective import learning_rate
from .previews import filled_preview, lost_previews
from .run.best import describe_best
from .run.events import Event
from .run.folder import Run
from .run.high_loss import describe_high_losses
from .trainable import Trainable
from .trainer import Trainer


def describe_resuming(run: Run, step: int, events: Sequence[Event], settings: TrainSettings, report: Report) -> None:
    """`events` are those up to `step`, from which the run goes on."""
    logged = {event["step"] for event in events if event["event"] in ("step", "skipped")}
    if (lost := step - len(logged)) > 0:
        report.note(f"{run.log_file.name} lacks {lost} of the {step} steps so far, so the loss curve has a gap.")
    lengths = [event["steps"] for event in events if event["event"] == "start" and event["step"] < step]
    changed = {name for event in events if event["step"] == step for name in event.get("settings", ())}
    if changed & {"learning_rate", "schedule", "warmup_steps", "schedule_cycles"}:
        return
    if lengths and step <= lengths[-1] < settings.steps and step > settings.warmup_steps:
        before, now = learning_rate(replace(settings, steps=lengths[-1]), step - 1), learning_rate(settings, step)
        if now > before > 0:
            report.note(
                f"Stretching the {settings.schedule} schedule from {lengths[-1]} to {settings.steps} steps raised the "
                f"learning rate {now / before:,.1f} times at step {step}, from {before:.3g} to {now:.3g}. "
                "For a gentler end, start a new run from the LoRA at a low rate."
            )


def describe_previews(settings: TrainSettings, report: Report) -> None:
    if unused := sorted({name for line in settings.preview_prompts for name in PreviewLine.parse(line).unused()}):
        known = ", ".join(f"--{name}" for name in OPTIONS)
        report.not_engaged[f"{', '.join(unused)} in the preview prompts"] = f"a preview takes only {known}"


def describe_defaults(
    model: Trainable, cache: Cache, asked: TrainSettings, filled: TrainSettings, report: Report
) -> None:
    """A preview line's own options are no defaults, so the previews' are those of a line that has none."""
    if asked.preview_prompts:
        (request,) = replace(filled, preview_prompts=("plain",)).previews()
        request = filled_preview(request, model, cache)
        names = ("steps", "cfg", "width", "height", "frames")
        filled = replace(filled, **{f"preview_{name}": getattr(request, name) for name in names})
    report.defaults |= filled_in(asked, filled)


def describe_outcome(model: Trainable, run: Run, loader: BatchLoader, report: Report) -> None:
    describe_high_losses(run, report)
    model.review(run.newest_lora(), report)
    describe_best(run, len({entry.item.digest for entry in loader.held_out}), report)
    for file in lost_previews(run, run.events()):
        report.note(f"{run.relative(file)} is {'damaged' if os.path.lexists(file) else 'gone'}, so it is not shown.")


def describe_trainer(trainer: Trainer, loader: BatchLoader, report: Report) -> None:
    network, settings, adapter = trainer.network, trainer.settings, trainer.adapter
    values = sum(parameter.numel() for parameter in adapter.parameters.values())
    report.engaged["adapter"] = (
        f"{TITLES[adapter.kind]} of rank {adapter.rank} and alpha {adapter.alpha:g}, "
        f"{values:,} values on {len(adapter.layers)} layers"
    )
    report.engaged["optimizer"] = f"{settings.optimizer} at {settings.learning_rate:g}"
    if settings.optimizer_args:
        report.engaged["optimizer"] += f", with {settings.optimizer_args}"
    if trainer.optimizer.defaults.get("fused"):
        report.engaged["fused optimizer"] = "one kernel updates many tensors"
    elif network.device.type != "cpu":
        report.not_engaged["fused optimizer"] = f"PyTorch has none for {settings.optimizer} on this device"
    _describe_options(settings, loader, report)
    report.engaged["precision"] = f"{dtype_name(network.dtype)} on {network.device}, LoRA and loss in fp32"
    if trainer.loss_scale > 1:
        report.engaged["loss scaling"] = "keeps fp16's gradients in range"
    if trainer.ranks.count > 1:
        report.engaged["data parallel"] = f"{trainer.ranks.count} ranks share {settings.accumulation} batches a step"
    if settings.gradient_checkpointing:
        report.engaged.setdefault("gradient checkpointing", "per block")
    if loader.pinned:
        report.engaged["pinned memory"] = "batches are pinned ahead of their step"
    elif settings.pin_memory:
        report.not_engaged["pinned memory"] = "it needs CUDA, and a host that allows pinning"
    if settings.validate_every and not loader.held_out:
        report.not_engaged["validation"] = "the dataset holds nothing out: give it a validation split"


def _describe_options(settings: TrainSettings, loader: BatchLoader, report: Report) -> None:
    if settings.epochs:
        report.engaged["epochs"] = f"{settings.epochs}, which comes to {settings.steps} steps on this dataset"
    if settings.cuts:
        report.engaged["noise levels"] = f"only from {settings.cut_below} to {settings.cut_above} of 1000"
    if settings.ema_decay:
        report.engaged["EMA"] = f"decay {settings.ema_decay:g}; files, previews and validation use the average"
    if settings.schedule != "cosine_with_restarts" and settings.schedule_cycles != TrainSettings.schedule_cycles:
        report.not_engaged["schedule_cycles"] = "it needs the schedule cosine_with_restarts"
    if preserved := sum(bool(entry.class_texts) for entry in loader.training):
        items = f"{preserved} of {len(loader.training)} items"
        report.engaged["output preservation"] = f"at weight {settings.preservation_weight:g}, on {items}"
    elif settings.preservation_weight != TrainSettings.preservation_weight:
        report.not_engaged["output preservation"] = "it needs a dataset with a trigger_word and a class_word"
