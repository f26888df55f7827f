"""The video a chunk at a time: four distilled steps that read the carried state, and a clean pass that writes it."""

from collections.abc import Callable, Iterator
from itertools import count, pairwise

import torch
from torch import Tensor

from ...model.base import Loaded
from ...progress import Progress, silent
from ...report import Report
from ...settings.sana_wm import chunks
from .camera.rays import Track
from .decoding import decode_chunks
from .denoiser import Dit
from .latents import finite, noise
from .refiner import refine
from .shot import Shot

TIMESTEPS = (1000, 960, 889, 727, 0)


class Stream:
    """The DiT's memory of one walk."""

    def __init__(self, dit: Dit, track: Track) -> None:
        self._dit = dit
        self._track = track
        self._done = 0
        self.state = dit.empty_state()

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.state)

    def advance(self, latent: Tensor, before_pass: Callable[[], None] = lambda: None) -> Tensor:
        """The next chunk, from its noise. In the first chunk, frame 0 is the start picture and stays as it is."""
        frames = range(self._done, self._done + latent.shape[2])
        view = self._dit.view(self._track, frames)
        noisy = torch.tensor([frame > 0 for frame in frames], device=latent.device)
        for timestep, following in pairwise(TIMESTEPS):
            before_pass()
            velocity = self._dit(latent, noisy * timestep, view, self.state)
            latent = torch.where(noisy[:, None, None], latent + (following - timestep) / 1000 * velocity, latent)
        before_pass()
        self._dit(latent, noisy * 0, view, self.state, remember=True)
        self._done = frames.stop
        return latent


def stream_latents(loaded: Loaded, shot: Shot, report: Report, progress: Progress = silent) -> Iterator[Tensor]:
    """Model-space chunks on the CPU, each made when it is asked for. Needs "dit"."""
    shot.begin("streaming", report)
    report.not_engaged["CFG"] = "the streaming model is distilled to four steps without guidance"
    dit = Dit(loaded, [shot.prompt], shot.settings.switches)
    walk = Stream(dit, shot.start.track(shot.camera))
    generator = torch.Generator().manual_seed(shot.settings.seed)
    spans = chunks(shot.latent_frames)
    passes = count()
    total = len(spans) * len(TIMESTEPS)
    for span in spans:
        latent = noise(shot.start.latent, len(span), generator)
        if span.start == 0:
            latent[:, :, :1] = shot.start.latent
        latent = walk.advance(latent.to(loaded.device), lambda: progress("Sampling", next(passes), total))
        dit.report(report)
        yield finite(latent, "SANA-WM DiT").cpu()
    progress("Sampling", total, total)


def stream(
    loaded: Loaded,
    shot: Shot,
    report: Report,
    progress: Progress = silent,
    refiner_prompt: Tensor | None = None,
    decode: Callable[..., Iterator[Tensor]] = decode_chunks,
) -> Iterator[Tensor]:
    """Frames as they come, 25 and then 24 at a time, as [frames, height, width, 3] in 0..1 on the CPU.

    Needs "dit" and "vae", and "refiner" if there is a prompt for it. `decode` is called as `decode_chunks` is.
    """
    latents = stream_latents(loaded, shot, report, progress)
    if refiner_prompt is not None:
        latents = refine(loaded, latents, refiner_prompt, shot.settings.seed, report, progress)
    return decode(loaded, latents, report, progress)
