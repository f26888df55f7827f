"""A copy of a run's events for TensorBoard, where that package is installed. Its failures never end a run.

Records are written here and now. `SummaryWriter` has a thread for that, which prints a traceback when the disk is full.
"""

import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...report import Report
from ..previews import preview_frames
from .events import Event
from .folder import Run

_FEATURE = "TensorBoard"
_SCALARS = (
    *("loss", "preservation_loss", "validation_loss", "learning_rate", "gradient_norm"),
    *("steps_per_second", "ram_bytes", "vram_bytes"),
)


class TensorBoardLogger:
    def __init__(self, run: Run, first_step: int, report: Report) -> None:
        self._run = run
        self._report = report
        self._writer: Any = None
        try:
            if find_spec("tensorboard"):
                self._open(first_step)
                report.engaged[_FEATURE] = f"logs are in {run.folder.name}/{run.board.name}"
        except Exception as error:
            self._give_up(error)

    def _open(self, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._run.board.mkdir(exist_ok=True)
        seconds, rest = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names.
        self._writer = RecordWriter((self._run.board / f"events.out.tfevents.{seconds:010}.{rest:09}").open("xb"))
        self._write(0, file_version="brain.Event:2")
        # A start hides the steps from there on, which a killed run logged and which are now taken again.
        self._write(first_step and first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, event: Event) -> None:
        if self._writer is None:
            return
        try:
            from torch.utils.tensorboard import summary

            for name in event.keys() & _SCALARS:
                self._write(event["step"], summary=summary.scalar(name, event[name]))
            if event["event"] == "preview" and (frames := preview_frames([self._run.folder / event["file"]])):
                picture = summary.image(f"preview/{event['number']}", np.array(frames[len(frames) // 2]), 1, "HWC")
                self._write(event["step"], summary=picture)
            self._writer.flush()
        except Exception as error:
            self._give_up(error)

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto import event_pb2

        self._writer.write(event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with suppress(Exception):
                writer.close()

    def _give_up(self, error: Exception) -> None:
        self._report.engaged.pop(_FEATURE, None)
        self._report.not_engaged[_FEATURE] = f"it failed with {type(error).__name__}: {error}"
        self.close()
