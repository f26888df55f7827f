"""A sampler under the adaptive method, with its report. Our samplers and the host's both go through this."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from ...report import Report
from ...settings.accel import StepCacheSettings
from . import policy
from .adaptive import AdaptiveRun
from .response import Denoise, Sampler, UnfitSamplerError, measure

METHOD = "adaptive"
Velocity = Callable[[Tensor, int], Tensor]
Solver = Callable[[Velocity, Tensor, Sequence[float]], Tensor]


@dataclass
class Adapted:
    """For one sampling call. With a sampler that does not suit, everything is computed and the report says why."""

    settings: StepCacheSettings
    sampler: Sampler
    """It is only run on trial latents."""
    sigmas: Sequence[float]
    report: Report
    flow: bool = True
    conditioning: Callable[[float], Hashable] = lambda level: None
    """What is in force at a noise level."""
    streams: Sequence[Sequence[int]] = ()
    mask: Tensor | None = None
    _run: AdaptiveRun | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        try:
            response = measure(self.sampler, self.sigmas)
        except UnfitSamplerError as error:
            self.report.not_engaged[METHOD] = f"{error}; choose another sampler, or the method forecast"
            return
        budget = round(policy.budget_of(self.settings, self._steps) * response.calls / self._steps)
        in_force = [self.conditioning(level) for level in response.levels]
        breaks = [call for call in range(1, response.calls) if in_force[call] != in_force[call - 1]]
        self._run = AdaptiveRun(response, max(1, budget), self.flow, breaks, self.streams, self.mask)
        if breaks:
            self.report.note("A conditioning began or ended midway, so that step was computed in full.")

    @property
    def _steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def computed_steps(self) -> int:
        """For a sampler with several calls to a step, as many steps as make that many calls."""
        if self._run is None:
            return self._steps
        return max(1, round(len(self._run.computed) * self._steps / self._run.response.calls))

    def estimate(self, x: Tensor, level: float, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """For each call that the sampler makes, in order. `compute` gives the stacked estimates for a latent."""
        return self._run.estimate(x, level, compute) if self._run else compute(x)

    def velocity(self, x: Tensor, step: int, compute: Velocity) -> Tensor:
        """`estimate`, for a solver of the flow equation."""
        level = self.sigmas[step]
        return (x - self.estimate(x, level, lambda moved: (moved - level * compute(moved, step))[None])[0]) / level

    def finish(self, result: Tensor) -> Tensor:
        """From the sampler's result to the sample."""
        if (run := self._run) is None:
            return result
        result = run.corrected(result)
        self.release()
        unit = "steps" if run.response.calls == self._steps else "model calls"
        chosen = ", ".join(str(call + 1) for call in run.computed)
        self.report.engaged[METHOD] = (
            f"computed {len(run.computed)} of {run.response.calls} {unit} "
            f"(chosen as the run went, with no profile: {chosen}; approximate)"
        )
        if not result.isfinite().all():
            self.report.note("The model gave NaN or infinite values, so nothing more was skipped.")
        elif run.strayed:
            self.report.note("The sampler made other calls than in its trial, so the rest were computed in full.")
        elif run.too_sparse:
            self.report.note(
                f"Simply taking {self.computed_steps} steps may do as well, as the gaps are too wide to forecast: "
                "raise the budget, or lower the step count and remove the step cache."
            )
        return result

    def release(self) -> None:
        if self._run:
            self._run.release()


def as_sampler(solver: Solver) -> Sampler:
    """Of a solver of the flow equation."""

    def velocity(denoise: Denoise, sigmas: Sequence[float], x: Tensor, step: int) -> Tensor:
        return (x - denoise(x, sigmas[step])[0]) / sigmas[step]

    return lambda denoise, x, sigmas: solver(partial(velocity, denoise, sigmas), x, sigmas)
