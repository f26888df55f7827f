"""The whole video at once, as diffusers' pipeline makes it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...model.base import AroundBlocks, Loaded, run_blocks
from ...progress import Progress, silent
from ...report import Report
from ...settings.sana_wm import WorldSettings
from .denoiser import Dit
from .latents import finite, noise
from .shot import Shot


def sigmas(settings: WorldSettings) -> list[float]:
    """From 1 down to 0, one more than the steps. diffusers' schedule, whose last level is shifted twice."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(shift=settings.shift)
    scheduler.set_timesteps(settings.steps)
    return scheduler.sigmas.tolist()


class Bidirectional:
    """Needs "dit"."""

    def __init__(self, loaded: Loaded, shot: Shot, report: Report) -> None:
        texts = [shot.prompt]
        if shot.settings.guided:
            if shot.negative is None:
                raise ValueError("a guided shot needs an encoded negative prompt, even an empty one")
            texts.append(shot.negative)
        shot.begin("bidirectional", report)
        self.sigmas = sigmas(shot.settings)
        self._shot = shot
        self._report = report
        self._device = loaded.device
        self._rows = len(texts)
        self._dit = Dit(loaded, texts, shot.settings.switches)
        self._view = self._dit.view(shot.start.track(shot.camera), range(shot.latent_frames))

    def velocity(self, latent: Tensor, step: int, around: AroundBlocks = run_blocks) -> Tensor:
        """Guided. `around` is called once, on a batch with a row for each of `branches`."""
        return self.guide(self.branches(latent, step, around))

    def branches(self, latent: Tensor, step: int, around: AroundBlocks = run_blocks) -> list[Tensor]:
        """The velocity for the prompt and, under guidance, for the negative prompt."""
        timesteps = torch.full((latent.shape[2],), self.sigmas[step]) * 1000
        timesteps[0] = 0
        rows = self._dit(latent.expand(self._rows, -1, -1, -1, -1), timesteps, self._view, around=around)
        rows[:, :, :1] = 0  # The start picture stays, and a step cache should know that it does.
        return list(rows.split(1))

    def guide(self, branches: Sequence[Tensor]) -> Tensor:
        wanted, *unwanted = branches
        return torch.lerp(unwanted[0], wanted, self._shot.settings.cfg) if unwanted else wanted

    def run(self, progress: Progress = silent, velocity: Callable[[Tensor, int], Tensor] | None = None) -> Tensor:
        """The model-space latent, on the CPU. A step cache passes a `velocity` that wraps this object's own."""
        shot = self._shot
        steps = self._shot.settings.steps
        drawn = noise(shot.start.latent, shot.latent_frames, torch.Generator().manual_seed(shot.settings.seed))
        start = shot.start.latent.to(self._device)
        latent = torch.cat([start, drawn[:, :, 1:].to(self._device)], dim=2)
        for step in range(steps):
            progress("Sampling", step, steps)
            latent = latent + (self.sigmas[step + 1] - self.sigmas[step]) * (velocity or self.velocity)(latent, step)
            latent[:, :, :1] = start
            self._dit.report(self._report)
        progress("Sampling", steps, steps)
        return finite(latent, "SANA-WM DiT").cpu()
