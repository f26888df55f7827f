"""Which of a run's LoRAs a grid shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import KilnError
from ...report import Report
from ...settings.compare import ALL, BEST, LAST, USUAL_COLUMNS
from ...train.run.best import best_checkpoint
from ...train.run.folder import Run
from ...train.run.loras import opened

_MOST_NAMED = 12


@dataclass(frozen=True)
class Column:
    step: int
    files: tuple[Path, ...] = ()
    """One for each expert. The base model, at step 0, has none."""
    marks: tuple[str, ...] = ()

    @property
    def label(self) -> list[str]:
        lines = [f"step {self.step}" if self.files else "base model", ", ".join(self.marks)]
        return list(filter(None, lines))


def columns_of(runs: Sequence[Run], chosen: Sequence[str], report: Report) -> list[Column]:
    """The base model, then the chosen steps in their order. With two experts, the steps that both runs have."""
    verdict = best_checkpoint(runs[0], runs[0].events()) if len(runs) == 1 else None
    each = [_loras(run, report) for run in runs]
    steps = sorted(set.intersection(*map(set, each)))
    folder = runs[0].folder
    if not steps:
        raise KilnError(f"{folder} holds no LoRA yet: train until the first save, or choose another run.")
    marks = {BEST: verdict.step if verdict and verdict.step in steps else None, LAST: steps[-1]}
    wanted = set() if chosen else _spread(steps, set(filter(None, marks.values())))
    for word in chosen:
        if word == ALL:
            wanted |= set(steps)
        elif (step := marks[word] if word in marks else int(word)) in steps:
            wanted.add(step)
        elif word == BEST:
            raise KilnError(
                f"{folder} has no best checkpoint, which takes one expert and a validation split: give steps."
            )
        elif step:
            have = ", ".join(map(str, steps[-_MOST_NAMED:]))
            raise KilnError(f"{folder} has no checkpoint of step {step}: choose among {have}, or {ALL}.")
    if not chosen and len(wanted) < len(steps):
        report.note(f"{len(wanted)} of the run's {len(steps)} checkpoints are shown: set checkpoints for others.")
    if verdict and marks[BEST]:
        report.note(verdict.reason)
    return [
        Column(0),
        *(
            Column(step, tuple(files[step] for files in each), tuple(mark for mark in marks if marks[mark] == step))
            for step in sorted(wanted)
        ),
    ]


def _loras(run: Run, report: Report) -> dict[int, Path]:
    """By step. A checkpoint comes before the files that training replaces, as it may still be going on."""
    if not run.recorded():
        raise KilnError(f"{run.folder} is not a run: give the folder that training wrote, with its settings.json.")
    best = best_checkpoint(run, run.events())
    found = {best.step: run.folder / best.file} if best.step and best.file else {}
    if (step := run.saved_step()) and run.lora_is_current():
        found[step] = run.lora
    for step in run.checkpoints():
        if opened(file := run.checkpoint(step)):
            found[step] = file
        else:
            report.note(f"{run.relative(file)} is damaged, so it is not shown.")
    if (lora := opened(run.lora)) and (named := lora.metadata.get("ss_steps", "")).isdecimal():
        found.setdefault(int(named), run.lora)  # A run that was copied without its state.
    return found


def _spread(steps: list[int], needed: set[int]) -> set[int]:
    """Evenly across the run. A needed step takes the place of the nearest."""
    places = np.linspace(len(steps), 0, min(len(steps), USUAL_COLUMNS), endpoint=False)
    spread = {steps[int(np.ceil(place)) - 1] for place in places}
    for step in needed - spread:
        spread.remove(min(spread - needed, key=lambda other: abs(other - step)))
        spread.add(step)
    return spread
