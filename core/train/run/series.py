"""The runs of one name: `name`, and the `name-2`, `name-3` that other data led to. One that a user named so is not."""

import itertools
import os
import re
from pathlib import Path

from ...cache.index import Cache
from ...errors import KilnError
from ...report import Report
from .folder import LOCK, Run
from .manifest import other_data, recorded_order


def series(folder: Path, report: Report | None = None) -> list[Run]:
    """The first need not exist. `report` is told of a folder that cannot be read, and so might belong."""
    runs = [Run(folder)]
    names = (entry.name for entry in folder.parent.glob("*-*") if entry.is_dir())
    numbered = re.compile(re.escape(folder.name) + r"-([2-9]|[1-9][0-9]+)")
    for number in sorted(int(match[1]) for name in names if (match := numbered.fullmatch(name))):
        run = _fork(folder, number)
        try:
            run.require_no_links()
            record = run.recorded()
        except KilnError as error:
            if report:
                report.note(f"{run.folder.name} was passed over. {error}")
            continue
        if record and record.get("fork_of", folder.name) == folder.name:  # The first release did not record it.
            runs.append(run)
    return runs


def run_for_data(folder: Path, cache: Cache, report: Report) -> Run:
    """The run of the series that was started on this data, or else one that holds nothing."""
    first = Run(folder)
    if _trains_on(first, cache) and first.work():
        return first
    runs = series(folder, report)
    if run := next((run for run in runs[1:] if _trains_on(run, cache) and _is_used(run)), None):
        report.note(f"This data belongs to a later run of {folder.name}, so this run is {run.folder.name}.")
        return run
    if not first.work():
        return first
    unused = (run for run in runs[1:] if not _is_used(run))
    forks = (_fork(folder, number) for number in itertools.count(2))
    run = next(itertools.chain(unused, filter(_is_free, forks)))
    report.note(
        f"{folder.name} was trained on {other_data(first, cache)} and is kept, so this run is {run.folder.name}."
    )
    return run


def _fork(folder: Path, number: int) -> Run:
    return Run(folder.with_name(f"{folder.name}-{number}"), fork_of=folder.name)


def _trains_on(run: Run, cache: Cache) -> bool:
    record = run.recorded()
    return record is not None and (record["data"] == cache.digest or recorded_order(run, cache) is not None)


def _is_used(run: Run) -> bool:
    try:
        return run.work() is not None
    except KilnError:  # Its state is damaged, which matters only to whoever continues it.
        return True


def _is_free(run: Run) -> bool:
    if not os.path.lexists(run.folder):
        return True
    return run.folder.is_dir() and not run.folder.is_symlink() and set(os.listdir(run.folder)) <= {LOCK}
