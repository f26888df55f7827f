"""The whole product once: make a dataset, cache it, train a LoRA, and sample before and after."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..cache.pixels import item_pixels
from ..data.load import load_dataset
from ..families.opening import open_model
from ..files import read_bytes, require_writable, scratch_folder, write_bytes, write_json
from ..media.charts import labelled_rows, save_png, to_image
from ..model.model import Model
from ..pipeline.trainable import FamilyTrainable
from ..pipeline.training import Uncached, train_lora
from ..progress import Progress
from ..sample.measure import psnr
from ..sample.sampler import sample
from ..settings.accel import StepCacheSettings
from ..settings.dataset import DatasetOptions
from ..settings.request import Request
from ..train.run.plot import loss_plot
from . import judge
from .lessons import Lesson
from .shapes import COLOURS

SEEDS = 32
_STEPS = 20
_CFG = 2.0
_SHOWN = 8


@dataclass(frozen=True)
class _Samples:
    pixels: Tensor
    computed_steps: int
    concept: float
    colour: float


def run_demo(lesson: Lesson, out: Path, device: torch.device, progress: Progress) -> dict[str, Any]:
    """Writes `demo.png`, `report.json`, the dataset and the LoRA. Every call trains afresh."""
    began = time.perf_counter()
    model = open_model(lesson.model)
    require_writable(out)
    source = out / f"{lesson.concept}-dataset"
    lesson.write_dataset(source)
    dataset = load_dataset(DatasetOptions(source, batch_size=lesson.batch_size), model.media, progress=progress)
    lora = out / f"{lesson.concept}-lora.safetensors"
    with scratch_folder(out) as scratch:
        data = Uncached(lambda: dataset, Path(scratch, "cache"))
        run = train_lora(FamilyTrainable(model, device), data, lesson.training, Path(scratch, "demo"), progress).run
        events = run.events()
        write_bytes(lora, read_bytes(run.newest_lora()))
        rows = {}
        for stage, variant in (("before", model), ("after", model.with_lora(lora))):
            cached = replace(variant, step_cache=StepCacheSettings("magcache", "quality"))
            profiles = Path(scratch, stage)
            sample(
                cached, Request(lesson.prompt("red"), seed=SEEDS, steps=_STEPS, cfg=_CFG), device, profiles=profiles
            )  # Calibrates.
            rows[stage] = _sample_seeds(lesson, variant, SEEDS, device, profiles, progress)
            rows[f"{stage}_magcache"] = _sample_seeds(lesson, cached, _SHOWN, device, profiles, progress)

    closeness = {
        stage: psnr(rows[f"{stage}_magcache"].pixels, rows[stage].pixels[:_SHOWN]) for stage in ("before", "after")
    }
    examples = torch.stack([item_pixels(item, False) for item in dataset.items[:_SHOWN]]) / 255
    panels = [(f'Dataset: {len(dataset.items)} examples of "{lesson.prompt("<colour>")}"', _strip(examples))]
    for stage in ("before", "after"):
        plain = rows[stage]
        cached_row = rows[f"{stage}_magcache"]
        title = f"{stage.capitalize()} training"
        panels.append((f"{title}: {lesson.concept} in {plain.concept:.0%} of {SEEDS} seeds", _strip(plain.pixels)))
        label = f"{title}, with MagCache: {cached_row.computed_steps} of {_STEPS} steps"
        label += f", {closeness[stage]:.0f} dB to the row above"
        panels.append((label, _strip(cached_row.pixels)))
    width = sum(picture.width + 8 for picture in panels[0][1]) - 8
    save_png(out / "demo.png", labelled_rows([*panels, ("", [loss_plot(events, (width, 240))])]))
    report = {
        "model": lesson.model,
        "concept": lesson.concept,
        "seeds": SEEDS,
        "concept_before": rows["before"].concept,
        "concept_after": rows["after"].concept,
        "colour_before": rows["before"].colour,
        "colour_after": rows["after"].colour,
        "train_steps": lesson.training.steps,
        "magcache": {
            "steps": _STEPS,
            "computed_steps": rows["after_magcache"].computed_steps,
            "psnr": closeness["after"],
        },
        "picture": str(out / "demo.png"),
        "lora": str(lora),
        "seconds": round(time.perf_counter() - began, 1),
    }
    write_json(out / "report.json", report)
    return report


def _sample_seeds(
    lesson: Lesson, model: Model, seeds: int, device: torch.device, profiles: Path, progress: Progress
) -> _Samples:
    colours = [list(COLOURS)[seed % len(COLOURS)] for seed in range(seeds)]
    results = []
    for seed, colour in enumerate(colours):
        progress("Sampling", seed, seeds)
        results.append(
            sample(model, Request(lesson.prompt(colour), seed=seed, steps=_STEPS, cfg=_CFG), device, profiles=profiles)
        )
    pixels = torch.cat([result.pixels for result in results])
    concept = sum(lesson.shows_concept(frames) for frames in pixels.numpy())
    followed = sum(judge.colour_of(frames[0]) == colour for frames, colour in zip(pixels.numpy(), colours, strict=True))
    return _Samples(pixels, results[0].computed_steps, concept / seeds, followed / seeds)


def _strip(pixels: Tensor) -> list[Image.Image]:
    """Pictures side by side, or each clip as its first, middle and last frame."""
    if pixels.shape[1] == 1:
        return [to_image(frames[0]).resize((96, 96)) for frames in pixels[:_SHOWN]]
    clips = pixels[:4, [0, pixels.shape[1] // 2, -1]]
    return [to_image(torch.cat(list(frames), dim=1)).resize((240, 80)) for frames in clips]
