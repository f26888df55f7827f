"""Where the host waits for the card, on a real one or on the stand-in."""

import warnings
from collections import Counter
from contextlib import contextmanager

import stand_in_card
import torch


@contextmanager
def syncs():
    """Afterwards the counter holds them by file and line."""
    sites = Counter()
    if card := stand_in_card.installed():
        with card.counting() as counts:
            yield sites
        sites.update(counts.sync_sites)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield sites
        finally:
            torch.cuda.set_sync_debug_mode("default")
    sites.update(f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message))


def syncs_by_step(events):
    """Of a run's events as they come. The first step, which also probes the memory and times things, is left out."""
    steps = []
    while True:
        with syncs() as sites:
            event = next(events, None)
        if event is None:
            return steps[1:]
        if event["event"] in ("step", "skipped"):
            steps.append(sites)
