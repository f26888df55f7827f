"""What the one writing rank puts into a run's folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...errors import KilnError
from ...files import delete, write_json
from ...held import HeldError, Patience
from ...report import Report
from ...weights.checkpoint import Checkpoint
from ..trainer import Trainer
from .best import Best, settle_best, write_best
from .events import CHANGE, Event
from .folder import Run
from .lock import HeldRun
from .loras import opened, tensors_hash, write_lora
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
        self._refusals: dict[str, str] = {}
        """The note on each file that is held."""
        self._unlogged: list[Event] = []
        self._log_patience = Patience()
        run = held.find()
        self._first_step = trainer.step
        self._best = settle_best(run, report)
        self._last_lora = (state.lora or state.stale_lora) if (state := run.state()) else ""
        """The digest of the only lora.safetensors that a save may replace."""
        self._kept = {event["step"] for event in run.events() if event.get("asked") or event["event"] == CHANGE}
        """The steps whose checkpoints `keep_last` leaves alone."""
        self.saved = trainer.step if run.lora_is_current() else 0
        """The step that the folder can continue from."""

    def log(self, event: Event) -> Event:
        """While the log is held, events wait here. Only the first of them and the last event delay the run."""
        run = self.held.find()
        self._board.add(event)
        if not self._unlogged or event["event"] == "end":
            self._log_patience = Patience()
        self._unlogged.append(event)
        append = partial(run.log, *self._unlogged, patience=self._log_patience)
        if self._try(run.log_file, f"it lacks the events from step {self._unlogged[0]['step']} on", append):
            self._unlogged.clear()
        return event

    def validated(self, loss: float) -> Event:
        run, step = self.held.find(), self._trainer.step
        event = {"event": "validation", "step": step, "validation_loss": loss, "best": self._is_best(run, loss)}
        if event["best"]:
            data, file = self._lora_bytes(), run.best
            self._best = Best(step, loss, tensors_hash(data))
            consequence = f"the best LoRA is {run.relative(run.checkpoint(step))}"
            if not self._try(file, consequence, partial(write_best, run, self._best, data, self._report)):
                self._write(file := run.checkpoint(step), data)
            event["file"] = run.relative(file)
        return self.log(event)

    def _is_best(self, run: Run, loss: float) -> bool:
        """Step 0 is the base model: a line to compare with, and never the best."""
        step, best = self._trainer.step, self._best
        if best is None:  # A best whose record is lost has already been compared with the steps so far.
            return step > (self._first_step if opened(run.best) else 0)
        # After a kill, the best step itself may be taken again.
        return step > 0 and (loss < best.validation_loss or (step, loss) == (best.step, best.validation_loss))

    def save(self, *, checkpoint: bool, asked: bool = False, stopping: bool = False) -> Event:
        """The state goes last, so that it never claims a step of which anything is missing.

        The LoRA needs one file only: where lora.safetensors is held, the step's checkpoint stands in for it.
        """
        data, step = self._lora_bytes(), self._trainer.step
        run = self.held.find()
        file = run.checkpoint(step)
        checkpoint = checkpoint and self._try(file, f"step {step} has no checkpoint", partial(self._write, file, data))
        write = partial(self._write, run.lora, data, outdated=self._is_last_lora(run.lora))
        if exported := self._try(run.lora, f"the LoRA of step {step} is {run.relative(file)}", write):
            self._last_lora = Checkpoint.open(run.lora).digest
        elif not checkpoint:
            self._write(file, data)
        written = run.lora if exported and not checkpoint else file
        event = {"event": "saved", "step": step, "file": run.relative(written), "checkpoint": checkpoint}
        if asked:
            event["asked"] = True
            self._kept.add(step)
        self.log(event)
        digest = {"lora" if exported else "stale_lora": self._last_lora}
        write = partial(write_state, run.state_file, step, self._trainer.state(), self._run_id, **digest)
        if stopping:  # No report follows, so a refusal has to be an error.
            write()
        elif not self._try(run.state_file, "the run can only be continued from an earlier save", write):
            return event
        self.saved = step
        self._prune(run, step)
        return event

    def finish_here(self) -> None:
        """The run stays finished at this step until its length is changed."""
        run = self.held.find()
        record = (run.recorded() or {}) | {"finished_at": self._trainer.step}
        consequence = "the run will train on if it is started again"
        self._try(run.settings_file, consequence, partial(write_json, run.settings_file, record))

    def _write(self, file: Path, data: bytes, *, outdated: bool = False) -> None:
        write_lora(file, data, self._report, outdated=outdated)

    def _prune(self, run: Run, step: int) -> None:
        if keep := self._trainer.settings.keep_last:
            patience = Patience()
            for old in [number for number in run.checkpoints() if number <= step and number not in self._kept][:-keep]:
                if not self._best or old != self._best.step:
                    self._try(file := run.checkpoint(old), "it was not deleted", partial(delete, file, patience))

    def _try(self, file: Path, consequence: str, action: Callable[[], object]) -> bool:
        """False if the file stays held. The report says so until a later attempt works."""
        if (earlier := self._refusals.pop(file.name, None)) in self._report.notes:
            self._report.notes.remove(earlier)
        try:
            action()
        except HeldError:
            self._refusals[file.name] = f"{file.name} is in use or read-only, so {consequence}."
            self._report.note(self._refusals[file.name])
            return False
        return True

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
