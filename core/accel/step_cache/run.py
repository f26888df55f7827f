"""The step cache for one sampling call. Our sampler and the patch for native models both drive this."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...errors import KilnError
from ...report import Report
from ...settings.accel import TABLE_OWN, StepCacheSettings
from . import policy
from .adapted import Adapted, Solver, Velocity, as_sampler
from .calibration import Recorder
from .forecast import Forecaster
from .profiles import ProfileFile


class StepCacheRun:
    """Without settings it computes everything. Its methods take each step once per conditioning."""

    def __init__(
        self, settings: StepCacheSettings | None, sigmas: Sequence[float], file: ProfileFile | None, report: Report
    ) -> None:
        self.sigmas = list(sigmas)
        self.report = report
        self.method = settings.method if settings else "step cache"
        self.plan: policy.SkipPlan | None = None
        self.recorder: Recorder | None = None
        self._file = file
        self._skipped: set[int] = set()
        self._computed: set[int] = set()
        self._residuals: dict[Hashable, tuple[int, Tensor]] = {}
        self._forecasters: dict[Hashable, Forecaster] = defaultdict(lambda: Forecaster(self.sigmas))
        self._heading: tuple[int, Tensor, Tensor] | None = None
        self._noisy = False
        self._lock = threading.Lock()
        self._adaptive: StepCacheSettings | None = None
        self._adapted: Adapted | None = None
        if settings:
            self._choose(settings)

    def _choose(self, settings: StepCacheSettings) -> None:
        if not policy.engages(settings, self.sigmas, self.report):
            return
        if settings.method == "adaptive":
            self._adaptive = settings
        elif settings.method == "magcache" and settings.table != TABLE_OWN:
            self.plan = policy.from_table(settings, self.sigmas)
        elif self._file is None:
            self.report.not_engaged[self.method] = "there is no folder for its profile"
        else:
            try:
                known = [] if settings.recalibrate else self._file.read()
            except KilnError as error:
                self.report.note(str(error))
                known = []
            self.plan = policy.from_calibrations(settings, self.sigmas, known)
            self.recorder = None if self.plan else Recorder(self.sigmas)

    @property
    def computed_steps(self) -> int:
        """A step counts as skipped only if it was for every conditioning."""
        if self._adapted:
            return self._adapted.computed_steps
        return len(self.sigmas) - 1 - len(self._skipped - self._computed)

    @property
    def watches_blocks(self) -> bool:
        return self.recorder is not None or self.skips("magcache")

    def skips(self, method: str) -> bool:
        return self.method == method and self.plan is not None and not all(self.plan.computed)

    def around(self, solver: Solver, velocity: Velocity) -> Velocity:
        """The guided `velocity`, as `solver` is to be given it. Its result then goes through `corrected`."""
        if self._adaptive is None:
            return velocity
        self._adapted = Adapted(self._adaptive, as_sampler(solver), self.sigmas, self.report)
        return partial(self._adapted.velocity, compute=velocity)

    def corrected(self, result: Tensor) -> Tensor:
        return self._adapted.finish(result) if self._adapted else result

    def velocities(self, step: int, key: Hashable, x: Tensor, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The velocity of each guidance branch at `x`, computed or forecast. `key` names the set of conditionings."""
        if not self.skips("forecast"):
            return compute()
        self._listen_for_noise(step, x)
        forecaster = self._forecasters[key]
        if self._skip(step, forecaster.last_step(x)):
            return forecaster.hold(step, x) if self._noisy else forecaster.predict(step)
        return forecaster.correct(step, x, compute())

    def _listen_for_noise(self, step: int, x: Tensor) -> None:
        """A sampler adds noise if it lands further from where the last velocity pointed than that step was long."""
        if self._heading and not self._noisy:
            earlier, start, velocity = self._heading
            stride = (self.sigmas[step] - self.sigmas[earlier]) * velocity
            if earlier < step and x.shape == start.shape and (x - start - stride).norm() > stride.norm():
                self._noisy = True
                self.report.note(
                    "This sampler adds noise at each step, so skipped steps hold the last estimate and the picture "
                    "moves more; the method adaptive forecasts them."
                )

    def blocks(self, step: int, keys: Sequence[Hashable], tokens: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        """The block stack's output, computed or from the last residual. The batch has an equal share for each key."""
        if not self.watches_blocks:
            return run(tokens)
        if (residual := self.recall(step, keys, tokens.device)) is not None:
            return tokens + residual
        output = run(tokens)
        self.remember(step, keys, output - tokens)
        return output

    def recall(self, step: int, keys: Sequence[Hashable], device: torch.device) -> Tensor | None:
        """The residual to add in place of running the blocks, or None if they have to run."""
        if not self.skips("magcache"):
            return None
        with self._lock:
            held = [self._residuals.get(key) for key in keys]
            if self._skip(step, min(entry[0] if entry else -1 for entry in held)):
                return torch.cat([entry[1].to(device) for entry in held if entry])
        return None

    def remember(self, step: int, keys: Sequence[Hashable], residual: Tensor) -> None:
        with self._lock:
            for key, share in zip(keys, residual.chunk(len(keys)), strict=True):
                if self.recorder:
                    self.recorder.residual(step, key, share)
                else:
                    self._residuals[key] = step, share

    def _skip(self, step: int, last_seen: int) -> bool:
        """Whether the plan skips this step, and what is held is from no earlier than the last step that it computes."""
        assert self.plan
        due = max(earlier for earlier in range(step + 1) if self.plan.computed[earlier])
        if due < step and last_seen < due:
            self.report.note("A conditioning began or changed shape midway, so that step was computed in full.")
        skip = due < step and last_seen >= due
        (self._skipped if skip else self._computed).add(step)
        return skip

    def in_full(self, step: int | None, why: str) -> None:
        """Account for a call that had to bypass the cache."""
        if self.plan or self.recorder:
            self.report.note(f"Computed in full: {why}.")
            if step is not None:
                self._computed.add(step)

    def observe(self, step: int, x: Tensor, guided: Tensor) -> None:
        """The velocity that the solver is given at `x`."""
        if self.recorder:
            self.recorder.velocity(step, x, guided)
        elif self.skips("forecast"):
            self._heading = step, x.clone(), guided

    def release(self) -> None:
        self._residuals.clear()
        self._forecasters.clear()
        self._heading = None

    def finish(self) -> None:
        """After a run that completed: save what it taught, and report."""
        self.release()
        if self.plan:
            partly = len(self._skipped & self._computed)
            outcome = f"computed {self.computed_steps - partly} of {len(self.sigmas) - 1} steps"
            if partly:
                outcome += f" in full, and skipped some of the model's calls in {partly}"
            self.report.engaged[self.method] = f"{outcome} ({self.plan.description}; approximate)"
        elif self.recorder and self._file:
            self.report.not_engaged[self.method] = f"this run computed every step to calibrate; {self._save()}"

    def _save(self) -> str:
        assert self.recorder and self._file
        calibration = self.recorder.result()
        if calibration is None or not (calibration.ratios if self.method == "magcache" else calibration.gram):
            return "it did not see every step, so nothing was saved"
        try:
            self._file.add(calibration)
        except KilnError as error:
            return f"the profile was not saved. {error}"
        return f"later runs skip steps by the profile saved as {self._file.path}"
