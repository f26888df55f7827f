"""What the one writing rank puts into a run's folder."""

from pathlib import Path

from ...errors import KilnError
from ...report import Report
from ...weights.checkpoint import Checkpoint
from ..trainer import Trainer
from .best import settle_best, write_best
from .events import Event
from .folder import Run
from .lock import HeldRun
from .loras import opened, write_lora
from .metadata import lora_bytes
from .state import write_state
from .tensorboard import TensorBoardLogger


class RunWriter:
    def __init__(
        self,
        held: HeldRun,
        run_id: str,
        trainer: Trainer,
        board: TensorBoardLogger,
        metadata: dict[str, str],
        batches_per_epoch: int,
        report: Report,
    ) -> None:
        self.held = held
        self._run_id = run_id
        self._trainer = trainer
        self._board = board
        self._metadata = metadata
        self._batches_per_epoch = batches_per_epoch
        self._report = report
        run = held.find()
        self._first_step = trainer.step
        self._best = settle_best(run, report)
        self._last_lora = (state.lora or state.stale_lora) if (state := run.state()) else ""
        """The digest of the only lora.safetensors that a save may replace."""
        self.saved = trainer.step if run.lora_is_current() else 0
        """The step that the folder can continue from."""

    def log(self, event: Event) -> Event:
        run = self.held.find()
        self._board.add(event)
        return run.log(event)

    def validated(self, loss: float) -> Event:
        run, step = self.held.find(), self._trainer.step
        event = {"event": "validation", "step": step, "validation_loss": loss, "best": self._is_best(run, loss)}
        if event["best"]:
            self._best = write_best(run, step, loss, self._lora_bytes(), self._report)
            event["file"] = run.relative(run.best)
        return self.log(event)

    def _is_best(self, run: Run, loss: float) -> bool:
        """Step 0 is the base model: a line to compare with, and never the best."""
        step, best = self._trainer.step, self._best
        if best is None:  # A best whose record is lost has already been compared with the steps so far.
            return step > (self._first_step if opened(run.best) else 0)
        # After a kill, the best step itself may be taken again.
        return step > 0 and (loss < best.validation_loss or (step, loss) == (best.step, best.validation_loss))

    def save(self, *, checkpoint: bool) -> Event:
        """The state goes last, so that it never claims a step of which anything is missing."""
        data, step = self._lora_bytes(), self._trainer.step
        run = self.held.find()
        try:
            if checkpoint:
                write_lora(run.checkpoint(step), data, self._report)
            write_lora(run.lora, data, self._report, outdated=self._is_last_lora(run.lora))
        except KilnError as error:
            # Windows cannot replace a LoRA that a loader has open. The steps are kept, and the next start exports them.
            if isinstance(error.__cause__, PermissionError):
                write_state(run.state_file, step, self._trainer.state(), self._run_id, stale_lora=self._last_lora)
            raise
        self._last_lora = Checkpoint.open(run.lora).digest
        file = run.checkpoint(step) if checkpoint else run.lora
        event = self.log({"event": "saved", "step": step, "file": run.relative(file), "checkpoint": checkpoint})
        write_state(run.state_file, step, self._trainer.state(), self._run_id, lora=self._last_lora)
        self.saved = step
        if keep := self._trainer.settings.keep_last:
            for old in [number for number in run.checkpoints() if number <= step][:-keep]:
                if not self._best or old != self._best.step:
                    run.checkpoint(old).unlink(missing_ok=True)
        return event

    def _is_last_lora(self, file: Path) -> bool:
        return (lora := opened(file)) is not None and lora.digest == self._last_lora

    def _lora_bytes(self) -> bytes:
        step, settings = self._trainer.step, self._trainer.settings
        with self._trainer.evaluating():
            tensors = self._trainer.adapter.export()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise KilnError(
                f"The LoRA overflowed by step {step} and was not saved: lower the learning rate in a new run."
            )
        counters = {"ss_steps": str(step), "ss_epoch": str(step * settings.accumulation // self._batches_per_epoch)}
        return lora_bytes(tensors, self._metadata | (counters if settings.store_metadata else {}))
