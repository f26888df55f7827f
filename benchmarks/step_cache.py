"""Our step caches against MagCache, the host's EasyCache and fewer steps, on the two trained tiny models.

`python benchmarks/step_cache.py picture.png` also plots quality against speed over a range of budgets.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from harness import DEVICE, finish, interleaved
from models import anima_prompt, as_ours, stock_anima
from native import Host, host

from framekiln.core import schedule
from framekiln.core.accel.step_cache.run import StepCacheRun
from framekiln.core.families.opening import open_model
from framekiln.core.media.charts import Series, chart, labelled_rows, save_png
from framekiln.core.model import vae
from framekiln.core.model.model import Model
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.sample.conditions import encode_conditions
from framekiln.core.sample.measure import psnr
from framekiln.core.sample.sampler import Result, sample
from framekiln.core.settings.accel import CALIBRATED_METHODS, METHODS, StepCacheSettings
from framekiln.core.settings.model import VaeOptions
from framekiln.core.settings.request import Request

CALIBRATION = {"tiny-anima": "a red circle", "tiny-hunyuan15": "a red circle moving left"}
PROMPTS = {
    "tiny-anima": ["a green square", "a yellow triangle", "a purple circle", "a cyan triangle"],
    "tiny-hunyuan15": ["a green square moving up", "a yellow triangle moving right", "a purple circle moving down"],
}
BATCH = {"tiny-anima": 12, "tiny-hunyuan15": 4}
FIRST_SEED = 1000
RUNS = ((50, 20), (20, 10))
PLOTTED_BUDGETS = (10, 14, 20, 30)
EASYCACHE_WINDOWS = ((0.15, 0.95), (0.05, 0.95))
"""Its default start and end, and a wider window. It is credited with the better of the two."""


class Trial:
    """One model and step count: a calibration on one sample, then runs on other prompts and seeds."""

    def __init__(self, name: str, steps: int, folder: Path) -> None:
        self.model, self.profiles = open_model(name), folder / f"{name}-{steps}"
        cached = replace(self.model, step_cache=StepCacheSettings())
        sample(cached, Request(CALIBRATION[name], steps=steps), DEVICE, profiles=self.profiles)
        self.requests = [
            Request(prompt, seed=FIRST_SEED + n, steps=steps, batch=BATCH[name]).filled(self.model.defaults)
            for n, prompt in enumerate(PROMPTS[name])
        ]
        self.full = [sample(self.model, request, DEVICE) for request in self.requests]

    def score(self, method: str, budget: int) -> dict[str, float]:
        results: list[Result] = []
        for request in self.requests:
            if method == "fewer_steps":
                results.append(sample(self.model, replace(request, steps=budget), DEVICE))
            else:
                cached = replace(self.model, step_cache=StepCacheSettings(method, budget=budget))
                results.append(sample(cached, request, DEVICE, profiles=self.profiles))
        return {
            "psnr": mean(psnr(result.pixels, full.pixels) for result, full in zip(results, self.full, strict=True)),
            "computed": mean(result.computed_steps for result in results),
            "speedup": sum(full.seconds for full in self.full) / sum(result.seconds for result in results),
        }

    def easycache(self, native: Host, budget: int) -> dict[str, float]:
        """Its threshold is searched per prompt, for the fewest computed steps that are no fewer than ours."""
        scores = []
        for request, full in zip(self.requests, self.full, strict=True):
            assert request.steps and request.shift
            texts = [condition["states"] for condition in encode_conditions(self.model, request, DEVICE, silent)]
            sigmas = schedule.sigmas(request.steps, request.shift)
            run = partial(
                native.call,
                "easycache",
                texts=texts,
                seed=request.seed,
                shape=list(full.latent.shape),
                sigmas=sigmas,
                cfg=request.cfg,
            )
            found = [_at_budget(partial(run, start=start, end=end), budget) for start, end in EASYCACHE_WINDOWS]
            fewest = min(count for _, count in found)
            scores.append(
                max((psnr(self._decoded(latent), full.pixels), count) for latent, count in found if count == fewest)
            )
        return {"psnr": mean(score for score, _ in scores), "computed": mean(count for _, count in scores)}

    def _decoded(self, raw: torch.Tensor) -> torch.Tensor:
        with self.model.use(["vae"], DEVICE) as loaded:
            rows = self.model.to_model_space(raw).split(1)
            return torch.stack([vae.decode(self.model, loaded, row, VaeOptions()) for row in rows])


def _at_budget(run: Any, budget: int) -> tuple[torch.Tensor, int]:
    low, high, best = 0.01, 3.0, None
    for _ in range(8):
        latent, count = run(threshold=(middle := (low * high) ** 0.5))
        if count >= budget and (best is None or count < best[1]):
            best = latent, count
        if count == budget:
            break
        low, high = (middle, high) if count > budget else (low, middle)
    return best or run(threshold=0.0)


@torch.no_grad()
def skipped_shares(folder: Path) -> dict[str, float]:
    """What a skipped step costs of a computed one, on six of Anima's 28 blocks at 512 px."""
    model, sigmas = as_ours("tiny-anima", stock_anima(6), folder), schedule.sigmas(20, 3)
    x, sigma, shares = torch.randn(1, 16, 1, 64, 64, device=DEVICE), torch.tensor([0.6], device=DEVICE), {}
    with model.use(["dit", "adapter"], DEVICE) as loaded:
        denoiser = model.family.denoiser(loaded, Report())
        prepared = denoiser.prepare([anima_prompt()])
        for method in CALIBRATED_METHODS:
            run = StepCacheRun(StepCacheSettings("magcache", table="flux"), sigmas, None, Report())
            assert run.plan
            run.method, skip = method, run.plan.computed.index(False)

            def step(number: int, run: StepCacheRun = run) -> None:
                around = partial(run.blocks, number, [0])
                run.velocities(number, 0, x, lambda: [denoiser(x, sigma, prepared, around=around)])

            step(skip - 2)
            seconds = interleaved({"computed": partial(step, skip - 1)}, 1, 0) | interleaved(
                {"skipped": partial(step, skip)}
            )
            shares[method] = seconds["skipped"] / seconds["computed"]
    return shares


def plot(trials: list[Trial], path: Path) -> None:
    colours, charts = (
        {"adaptive": "#1a8a4a", "forecast": "#1f4fa3", "magcache": "#d9731a", "fewer_steps": "#777777"},
        [],
    )
    for trial in trials:
        scores = {method: [trial.score(method, budget) for budget in PLOTTED_BUDGETS] for method in colours}
        series = [
            Series(
                method.replace("_", " "), [(50 / s["computed"], s["psnr"]) for s in scores[method]], colour, dots=True
            )
            for method, colour in colours.items()
        ]
        charts.append(
            chart(
                f"{trial.model.name} (a toy model): PSNR in dB",
                "speed: 50 steps over those computed",
                series,
                (440, 300),
            )
        )
    save_png(path, labelled_rows([("", charts)]))


def _single_file(model: Model, folder: Path) -> str:
    with model.use(["dit"], torch.device("cpu"), precision="fp32") as loaded:
        return str(as_ours(model.name, dict(loaded.nets), folder, torch.float32).spec("dit").checkpoint.path)


def main(folder: Path) -> None:
    runs: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
    long_trials = []
    with host(folder) as native:
        if native:
            native.call("load", file=_single_file(open_model("tiny-hunyuan15"), folder))
        for name in PROMPTS:
            for steps, budget in RUNS:
                trial = Trial(name, steps, folder)
                scores = {method: trial.score(method, budget) for method in (*METHODS, "fewer_steps")}
                if native and trial.model.family.video:
                    scores["easycache"] = trial.easycache(native, budget)
                runs.setdefault(f"{budget}_of_{steps}", {})[name] = scores
                long_trials += [trial] * (steps == 50)
    if len(sys.argv) > 1:
        plot(long_trials, Path(sys.argv[1]))

    def leads(run: str, method: str = "forecast") -> dict[str, float | None]:
        """The smaller of the two models' leads."""
        return {
            f"db_over_{rival}": min(
                (s[method]["psnr"] - s[rival]["psnr"] for s in runs[run].values() if rival in s), default=None
            )
            for rival in ("magcache", "fewer_steps", "easycache")
        }

    adaptive = {run: leads(run, "adaptive") for run in runs}
    finish(
        **leads("20_of_50"),
        at_10_of_20=leads("10_of_20"),
        adaptive=adaptive,
        skipped_step_share=skipped_shares(folder),
        runs=runs,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
