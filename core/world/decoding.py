"""From a walk's latents to its frames, in whichever way the memory allows."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import torch
from torch import Tensor

from ..errors import KilnError, is_out_of_memory
from ..families.sana_wm.decoding import decode_chunks
from ..model import vae
from ..model.base import Loaded
from ..model.retrying import first_that_fits, release_memory
from ..progress import Progress
from ..report import Report
from ..sample.keeping import holding
from ..settings.model import VaeOptions, smaller_tiles
from ..settings.sana_wm import chunks
from .plan import WorldPlan


class WalkDecoder:
    """Hands each frame to `take` once, however often decoding has to begin again."""

    def __init__(self, plan: WorldPlan, take: Callable[[Tensor], None], progress: Progress) -> None:
        self._plan = plan
        self._take = take
        self._progress = progress
        self._taken = 0
        self._postponed: Tensor | None = None

    def live(self, loaded: Loaded, latents: Iterator[Tensor], report: Report, progress: Progress) -> Iterator[Tensor]:
        """As `decode_chunks`. If memory runs out, the rest is only sampled, and left to `finish`."""
        made: list[Tensor] = []
        sampling = False

        def recorded() -> Iterator[Tensor]:
            nonlocal sampling
            sampling = True
            for latent in latents:
                made.append(latent.cpu())
                sampling = False
                yield latent
                sampling = True

        try:
            yield from decode_chunks(loaded, recorded(), report, progress)
            return
        except (MemoryError, RuntimeError) as error:
            if sampling or not is_out_of_memory(error):
                raise
        release_memory()
        report.note("Decoding ran out of memory beside the DiT, so the rest was decoded after the walk.")
        self._postponed = torch.cat([*made, *(latent.cpu() for latent in latents)], dim=2)

    def finish(self) -> None:
        """Once the DiT has left the device."""
        if self._postponed is not None:
            self.decode(self._postponed)

    def drain(self, source: Iterator[Tensor]) -> None:
        """`source` starts at the walk's first frame."""
        end = 0
        for frames in source:
            end += len(frames)
            if frames.isnan().any():
                raise KilnError("The VAE gave NaN or infinite values: use fp32 precision, or download it again.")
            if end > self._taken:
                self._take(frames[self._taken - end :])
                self._taken = end
            del frames  # Or it would stay in memory while the next chunk is made.

    def decode(self, latent: Tensor) -> None:
        """The whole walk. If that fails, the error is an `UndecodedError`, which holds the latent."""
        plan = self._plan
        workload, model, report = plan.workload, plan.model, plan.report
        side = max(workload.settings.width, workload.settings.height)
        tile = workload.vae_tile
        with holding(model.to_raw(latent)), model.use(["vae"], plan.device, self._progress, report=report) as loaded:
            if not workload.causal(model):
                report.not_engaged["causal decode"] = "this VAE's decoder looks ahead, so it takes all frames at once"
            elif self._decode_in_turn(loaded, latent, smaller := smaller_tiles(0, side)):
                return
            else:
                release_memory()
                report.note("Decoding ran out of memory, and was done again in tiles.")
                tile = smaller[0]
            if 0 < tile < side:
                report.engaged["VAE tiles"] = f"{tile} px (changes values slightly)"
            tick = partial(self._progress, "Decoding", 0, 1)
            frames = vae.decode(model, loaded, latent, VaeOptions(tile=tile), tick, report)
            self.drain(iter(frames.split(workload.settings.period)))

    def _decode_in_turn(self, loaded: Loaded, latent: Tensor, tiles: list[int]) -> bool:
        """False if memory ran out and there are `tiles` to try."""
        spans = chunks(latent.shape[2])
        report = self._plan.report

        def attempt(options: VaeOptions) -> None:
            done = count()
            pieces = (latent[:, :, span.start : span.stop] for span in spans)
            self.drain(
                decode_chunks(loaded, pieces, report, lambda *_: self._progress("Decoding", next(done), spans[-1].stop))
            )

        try:
            first_that_fits(attempt, [VaeOptions()], "Decoding", report, loaded.device)
        except (MemoryError, RuntimeError) as error:
            if not (tiles and is_out_of_memory(error)):
                raise
            return False
        return True
