"""What the page is told of a run's folder."""

from dataclasses import asdict
from typing import Any

from ...core.errors import KilnError
from ...core.train.run.best import best_checkpoint
from ...core.train.run.folder import WRITTEN_THROUGH, Run
from ...core.train.run.high_loss import high_losses
from ...core.train.run.series import series
from . import folders

_MOST_STEPS = 2000
"""Step events in a reply. A longer curve is thinned."""


def latest_of_name(name: str, forks: bool) -> dict[str, Any]:
    """The run that was last trained in the folder of this name or an expert's, and with `forks` in those it led to."""
    first, *experts = folders.run_folders(name, WRITTEN_THROUGH)
    runs = [run for run in map(Run, (first, *experts)) if _is_contained(run)]
    if forks:
        runs = [fork for run in runs for fork in series(run.folder)]
    latest = max(runs, key=lambda run: run.last_logged())
    return _described(latest) | {"title": name.strip() + latest.folder.name.removeprefix(first.name)}


def of_identity(identity: str, last_seen: str) -> dict[str, Any]:
    """The run with this id, even if its folder has been renamed. A copy has the same id, so `last_seen` goes first."""
    for folder in sorted(folders.runs().glob("*"), key=lambda folder: folder.name != last_seen):
        if folder.is_dir() and _is_contained(run := Run(folder)) and run.identity() == identity:
            return _described(run) | {"title": folder.name}
    return {"run": last_seen, "title": last_seen, "id": identity, "events": [], "gone": True}


def _is_contained(run: Run) -> bool:
    try:
        run.require_no_links()
    except KilnError:
        return False
    return True


def _described(run: Run) -> dict[str, Any]:
    events = run.events()
    steps = [event for event in events if event["event"] == "step"]
    kept = {event["step"] for event in steps[:: -(len(steps) // _MOST_STEPS + 1)]}
    return {
        "run": run.folder.name,
        "id": run.identity(),
        "events": [event for event in events if event["event"] != "step" or event["step"] in kept],
        "best": asdict(best_checkpoint(run, events)),
        "high_losses": [asdict(each) for each in high_losses(run, events)],
    }
