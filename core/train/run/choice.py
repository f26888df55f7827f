"""Which run a name leads to: its own folder, a fork that it led to before, or a new one."""

import itertools
import os
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...report import Report
from .changes import Asked, Changes, changes_since
from .folder import LOCK, Run
from .forks import Fork
from .series import numbered, series


def choose_run(
    folder: Path, asked: Asked, on_change: str, fork: Fork | None, report: Report, *, in_series: bool
) -> tuple[Run, Fork | None]:
    """With it, the fork to make if the run is new. Nothing is written, and a refusal is left to `claim`.

    Only runs that came from the checkpoint of `fork`, if one is given, can be meant. Unless `in_series`, `refuse` and
    `continue` mean `folder` itself.
    """

    def meant(run: Run) -> bool:
        return _is_used(run) and (not fork or (_record(run).get("origin") or {}).get("digest") == fork.digest)

    first = Run(folder)
    searches = in_series or on_change == "fork" or fork is not None
    if first.work() and meant(first) and not (searches and changes_since(first, asked)):
        return first, None
    runs = series(folder, report)
    found = {run: changes_since(run, asked) for run in runs if meant(run)}
    nearest = _nearest(found, on_change)
    if nearest and searches and _goes_on(found[nearest], on_change):
        if nearest != first:
            how = "differs least from what is asked" if found[nearest] else "has these settings and this data"
            report.note(f"A later run of {folder.name} {how}, so this run is {nearest.folder.name}.")
        return nearest, None
    if first in found and on_change != "fork":
        return first, None
    if nearest and not fork and found[nearest]:
        fork = Fork(nearest)
    elif nearest and not fork:
        report.note(f"{nearest.folder.name} has these settings and this data: name it to go on with it.")
    if not first.work():
        return first, fork
    unused = (run for run in runs[1:] if not _is_used(run))
    new = (numbered(folder, number) for number in itertools.count(2))
    return next(itertools.chain(unused, filter(_is_free, new))), fork


def _goes_on(changes: Changes, on_change: str) -> bool:
    return not changes or (on_change == "continue" and not changes.obstacle)


def _nearest(found: dict[Run, Changes], on_change: str) -> Run | None:
    """Of equals, the one that was trained last."""
    # A `name-2` of the first release may be one that the user named so.
    runs = [run for run, changes in found.items() if not (changes and run.fork_of and "fork_of" not in _record(run))]
    if on_change == "continue":
        able = [run for run in runs if not found[run].obstacle]
        runs = [run for run in runs if found[run] or not _is_false_start(run, able)]
    return min(runs, key=lambda run: (bool(found[run].obstacle), len(found[run]), -run.last_logged()), default=None)


def _is_false_start(run: Run, able: list[Run]) -> bool:
    """A fork from step 0 that was stopped behind the run that it left, as when `continue` was what the user meant."""
    record = _record(run)
    marks = record.get("changes", [])
    if len(marks) != 1 or marks[0]["step"] or record.get("finished_at"):
        return False
    parents = [other for other in able if other != run and other.folder.name == marks[0].get("run")]
    return any(run.saved_step() < min(parent.saved_step(), record["settings"]["steps"]) for parent in parents)


def _record(run: Run) -> dict[str, Any]:
    return run.recorded() or {}


def _is_used(run: Run) -> bool:
    try:
        return run.work() is not None
    except KilnError:  # Its state is damaged, which matters only to whoever continues it.
        return True


def _is_free(run: Run) -> bool:
    if not os.path.lexists(run.folder):
        return True
    return run.folder.is_dir() and not run.folder.is_symlink() and set(os.listdir(run.folder)) <= {LOCK}
