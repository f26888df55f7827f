"""The runs of one name: `name`, and the `name-2`, `name-3` that a change led to. One that a user named so is not."""

import re
from pathlib import Path

from ...errors import KilnError
from ...report import Report
from .folder import Run


def series(folder: Path, report: Report | None = None) -> list[Run]:
    """The first need not exist. `report` is told of a folder that cannot be read, and so might belong."""
    runs = [Run(folder)]
    names = (entry.name for entry in folder.parent.glob("*-*") if entry.is_dir())
    pattern = re.compile(re.escape(folder.name) + r"-([2-9]|[1-9][0-9]+)")
    for number in sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name))):
        run = numbered(folder, number)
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


def numbered(folder: Path, number: int) -> Run:
    return Run(folder.with_name(f"{folder.name}-{number}"), fork_of=folder.name)
