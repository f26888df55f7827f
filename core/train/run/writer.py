"""What the one writing rank puts into a run's folder."""

import math
from collections.abc import Sequence
from pathlib import Path

from ...errors import KilnError
from ...files import write_bytes
from ..trainer import Trainer
from .folder import Event, Run, best_validation
from .metadata import lora_bytes
from .tensorboard import TensorBoardLogger


class RunWriter:
    def __init__(
        self, run: Run, trainer: Trainer, board: TensorBoardLogger, metadata: dict[str, str], batches_per_epoch: int
    ) -> None:
        self._run, self._trainer, self._board = run, trainer, board
        self._metadata, self._batches_per_epoch = metadata, batches_per_epoch
        self._best = best_validation(run.events())
        self.saved = trainer.step if run.lora_is_current() else 0
        """The step that the folder can continue from."""

    def log(self, event: Event) -> Event:
        self._board.add(event)
        return self._run.log(event)

    def validated(self, loss: float) -> Event:
        """Step 0 is the base model: a line to compare with, and never the best."""
        step = self._trainer.step
        best = step > 0 and loss < (self._best["validation_loss"] if self._best else math.inf)
        event = {"event": "validation", "step": step, "validation_loss": loss, "best": best}
        if best:
            self._write_lora([self._run.best])
            self._best = event = event | {"file": self._run.relative(self._run.best)}
        return self.log(event)

    def save(self, *, checkpoint: bool) -> Event:
        """The state goes last, so that it never claims a step of which anything is missing."""
        run, step = self._run, self._trainer.step
        files = [run.checkpoint(step), run.lora] if checkpoint else [run.lora]
        try:
            self._write_lora(files)
        except KilnError as error:
            # Windows cannot replace a LoRA that a loader has open. The steps are kept, and the next start exports them.
            if isinstance(error.__cause__, PermissionError):
                run.write_state(step, self._trainer.state(), with_lora=False)
            raise
        event = self.log({"event": "saved", "step": step, "file": run.relative(files[0]), "checkpoint": checkpoint})
        run.write_state(step, self._trainer.state())
        self.saved = step
        if keep := self._trainer.settings.keep_last:
            for old in [number for number in run.checkpoints() if number <= step][:-keep]:
                if not self._best or old != self._best["step"]:
                    run.checkpoint(old).unlink(missing_ok=True)
        return event

    def _write_lora(self, files: Sequence[Path]) -> None:
        step, settings = self._trainer.step, self._trainer.settings
        with self._trainer.evaluating():
            tensors = self._trainer.adapter.export()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise KilnError(
                f"The LoRA overflowed by step {step} and was not saved: lower the learning rate in a new run."
            )
        counters = {"ss_steps": str(step), "ss_epoch": str(step * settings.accumulation // self._batches_per_epoch)}
        data = lora_bytes(tensors, self._metadata | (counters if settings.store_metadata else {}))
        for file in files:
            write_bytes(file, data)
