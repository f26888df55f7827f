"""The step cache's trade on a given model: speed and fidelity per preset, beside simply taking fewer steps."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from .. import schedule
from ..accel.step_cache.policy import unsupported_reason
from ..errors import KilnError
from ..media.charts import labelled_rows, to_image
from ..model.model import Model
from ..progress import Progress
from ..settings.accel import METHODS, PRESETS, StepCacheSettings
from ..settings.request import Request
from .measure import psnr
from .sampler import Result, sample


@dataclass(frozen=True)
class Trial:
    method: str
    preset: str
    computed_steps: int
    speedup: float
    psnr: float
    fewer_steps_psnr: float
    """Of an uncached run of `computed_steps` steps."""


@dataclass(frozen=True)
class Comparison:
    steps: int
    trials: list[Trial]
    picture: Image.Image

    def describe(self) -> str:
        lines = [f"{'method':10}{'preset':10}{'steps':>10}{'speed':>8}{'PSNR':>10}{'fewer steps':>14}"]
        for t in self.trials:
            steps = f"{t.computed_steps} of {self.steps}"
            lines.append(
                f"{t.method:10}{t.preset:10}{steps:>10}{t.speedup:7.2f}x{t.psnr:7.1f} dB{t.fewer_steps_psnr:11.1f} dB"
            )
        return "\n".join(lines)


def calibrate(model: Model, request: Request, device: torch.device, profiles: Path, progress: Progress) -> Result:
    """One full run, which saves a profile for the methods that need one."""
    request = request.filled(model.defaults)
    settings = StepCacheSettings(recalibrate=True)
    assert request.steps and request.shift
    if why := unsupported_reason(settings, schedule.sigmas(request.steps, request.shift)):
        raise KilnError(f"There is nothing to calibrate on {model.name}, as {why}.")
    return sample(replace(model, step_cache=settings), request, device, profiles=profiles, progress=progress)


def compare(model: Model, request: Request, device: torch.device, profiles: Path, progress: Progress) -> Comparison:
    """Give it a seed that calibration did not see."""

    def run(settings: StepCacheSettings | None, steps: int | None = None) -> Result:
        changed = replace(request, steps=steps or request.steps)
        return sample(replace(model, step_cache=settings), changed, device, profiles=profiles, progress=progress)

    full = run(None)
    fewer: dict[int, Result] = {full.steps: full}
    trials = []
    rows = [(f"All {full.steps} steps", [_thumbnail(full.pixels)])]
    for method in METHODS:
        for preset in PRESETS:
            result = run(StepCacheSettings(method, preset))
            count = result.computed_steps
            fewer[count] = fewer.get(count) or run(None, count)
            scores = (psnr(other.pixels, full.pixels) for other in (result, fewer[count]))
            trials.append(trial := Trial(method, preset, count, full.seconds / result.seconds, *scores))
            label = f"{method}, {preset}: {trial.psnr:.1f} dB (left). "
            label += f"Just {count} steps: {trial.fewer_steps_psnr:.1f} dB (right)"
            rows.append((label, [_thumbnail(result.pixels), _thumbnail(fewer[count].pixels)]))
    return Comparison(full.steps, trials, labelled_rows(rows, max(192, min(512, full.pixels.shape[2]))))


def _thumbnail(pixels: Tensor) -> Image.Image:
    """The first sample's last frame, where differences have had longest to grow."""
    return to_image(pixels[0, -1])
