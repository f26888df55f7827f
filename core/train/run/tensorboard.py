"""A copy of a run's events for TensorBoard, where that package is installed. Its failures never end a run."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...report import Report
from ..previews import preview_frames
from .folder import Event, Run

_FEATURE = "TensorBoard"
_SCALARS = ("loss", "validation_loss", "learning_rate", "gradient_norm", "steps_per_second", "ram_bytes", "vram_bytes")


class TensorBoardLogger:
    def __init__(self, run: Run, first_step: int, report: Report) -> None:
        self._run, self._report = run, report
        self._writer: Any = None
        try:
            if find_spec("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                # Purging hides the steps that a killed run logged and that are now taken again.
                self._writer = SummaryWriter(str(run.board), purge_step=first_step and first_step + 1, flush_secs=10)
                report.engaged[_FEATURE] = f"logs are in {run.folder.name}/{run.board.name}"
        except Exception as error:
            self._give_up(error)

    def add(self, event: Event) -> None:
        if self._writer is None:
            return
        try:
            for name in event.keys() & _SCALARS:
                self._writer.add_scalar(name, event[name], event["step"])
            if event["event"] == "preview":
                frames = preview_frames([self._run.folder / event["file"]])
                middle = np.array(frames[len(frames) // 2])
                self._writer.add_image(f"preview/{event['number']}", middle, event["step"], dataformats="HWC")
        except Exception as error:
            self._give_up(error)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):
                writer.close()

    def _give_up(self, error: Exception) -> None:
        self._report.engaged.pop(_FEATURE, None)
        self._report.not_engaged[_FEATURE] = f"it failed with {type(error).__name__}: {error}"
        self.close()
