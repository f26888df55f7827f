"""One cell of step_cache_pretrained.py: a reading of the model, a sampler and a step count."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import pretrained_peers as peers
import torch
from comfy_extras.nodes_easycache import EasyCacheNode
from pretrained_model import Forward, build, sample
from torch import Tensor

from framekiln.core.patching import patched
from framekiln.core.sample.measure import psnr
from framekiln.core.settings.accel import StepCacheSettings
from framekiln.nodes.host.step_cache import with_step_cache

TUNING_SEED = 1
SCORING_SEED = 2024
CALIBRATION_PICTURES = 10
SEARCH_PICTURES = 4
SEARCHES: dict[str, list[dict[str, Any]]] = {
    "spectrum": [
        {},
        {"share": 0.5},
        {"share": 0.5, "first": 3, "on_output": True},
        {"share": 0.5, "first": 3, "ridge": 0.001},
        {"share": 0.2, "first": 2, "ridge": 0.001, "on_output": True},
    ],
    "dpcache": [{}, {"order": 1}, {"first": 2, "on_output": True}, {"first": 2, "order": 1, "on_output": True}],
    "seacache": [{}, {"first": 4}],
    "taylorseer": [{}, {"order": 2}, {"first": 2, "order": 2}],
    "easycache": [{}, {"start": 0.05}],
}
"""The first of each is its authors' setting, but for the one that sets the number of calls."""

Run = Callable[[int, int], tuple[Tensor, int]]
"""From a seed and a number of pictures to the pictures and the model calls."""


class Cell:
    def __init__(self, flow: bool, sampler: str, steps: int, budget: int, pictures: int) -> None:
        self.patcher = build(flow)
        self.net = self.patcher.model.diffusion_model
        self.sampler = sampler
        self.steps = steps
        self.budget = budget
        self.pictures = pictures
        self.full = sample(self.patcher, sampler, steps, SCORING_SEED, pictures)[0]

    def score(self, run: Run) -> dict[str, Any]:
        pixels, calls = run(SCORING_SEED, self.pictures)
        return {"db": psnr(pixels, self.full), "calls": calls}

    def fewer_steps(self) -> dict[str, Any]:
        return self.score(partial(sample, self.patcher, self.sampler, self.budget))

    def ours(self, method: str) -> dict[str, Any]:
        """`forecast` calibrates on one picture first. `adaptive` is scored on its first run."""
        cached = with_step_cache(self.patcher, StepCacheSettings(method, budget=self.budget), None)
        if method != "adaptive":
            calibrating = with_step_cache(self.patcher, StepCacheSettings(method, recalibrate=True), None)
            sample(calibrating, self.sampler, self.steps, TUNING_SEED, 1)
        scores = self.score(partial(sample, cached, self.sampler, self.steps))
        assert scores["calls"] == self.budget, scores
        return scores

    def peer(self, name: str) -> dict[str, Any]:
        """At its authors' setting, and at the one that does best on other pictures."""
        runs = [self._peer(name, **options) for options in SEARCHES[name]]
        reference = self._tuning[0][:SEARCH_PICTURES]
        best = max(range(len(runs)), key=lambda n: psnr(runs[n](TUNING_SEED, SEARCH_PICTURES)[0], reference))
        authors = self.score(runs[0])
        return {"authors": authors, "best": (self.score(runs[best]) if best else authors) | SEARCHES[name][best]}

    @cached_property
    def _tuning(self) -> tuple[Tensor, dict[bool, list[Tensor]]]:
        """Full runs, and a sample of the last block's output and of the network's at each step."""
        seen: dict[bool, list[Tensor]] = {False: [], True: []}

        def forward(x: Tensor, time: float) -> Tensor:
            features = self.net.features(x, time)
            output = self.net.from_features(features, x, time)
            seen[False].append(features.flatten()[::37].clone())
            seen[True].append(output.flatten().clone())
            return output

        return self._with(lambda: forward, TUNING_SEED, CALIBRATION_PICTURES)[0], seen

    def _with(self, forward: Callable[[], Forward], seed: int, pictures: int) -> tuple[Tensor, int]:
        with patched(self.net, output=forward()):
            return sample(self.patcher, self.sampler, self.steps, seed, pictures)

    def _peer(self, name: str, **options: Any) -> Run:
        if name == "easycache":
            return self._at_budget(partial(self._easycache, **options))
        peer = partial(getattr(peers, name), self.net, self.steps, **options)
        if name == "seacache":
            return self._at_budget(lambda threshold: partial(self._with, partial(peer, threshold)))
        return partial(self._with, partial(peer, self.budget, *[self._tuning[1]] * (name == "dpcache")))

    def _easycache(self, threshold: float, start: float = 0.15) -> Run:
        cached = EasyCacheNode.execute(self.patcher, threshold, start, 0.95, False)[0]
        return partial(sample, cached, self.sampler, self.steps)

    def _at_budget(self, with_threshold: Callable[[float], Run]) -> Run:
        """The threshold is bisected on one picture, and lowered for a batch that gets fewer calls than ours."""
        low, high = 0.005, 5.0
        for _ in range(8):
            middle = (low * high) ** 0.5
            calls = with_threshold(middle)(TUNING_SEED, 1)[1]
            low, high = (middle, high) if calls >= self.budget else (low, middle)
            if calls == self.budget:
                break

        def run(seed: int, pictures: int) -> tuple[Tensor, int]:
            tries = (with_threshold(low * 0.9**n)(seed, pictures) for n in itertools.count())
            return next(result for result in tries if result[1] >= self.budget)

        return run


@torch.inference_mode()
def scores(rivals: list[str], **cell: Any) -> dict[str, Any]:
    own = Cell(**cell)
    found = {"adaptive": own.ours("adaptive")}
    for rival in rivals:
        if rival in SEARCHES:
            found[rival] = own.peer(rival)
        else:
            found[rival] = own.fewer_steps() if rival == "fewer_steps" else own.ours(rival)
    return found
