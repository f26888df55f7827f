"""Counts a job's steps on the stand-in card, which needs a process of its own. Takes the job's name and a JSON file."""

import json
import logging
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from kohya_jobs import GIB, JOBS, Job
from kohya_keeping import noting_levels
from kohya_steps import Side, free_memory, ours, theirs
from stand_in_card import CUDA, at_full_size, install

_UNLIMITED_GIB = 1024


def steady_step(card: Any, opening: AbstractContextManager[Side]) -> dict[str, Any]:
    with opening as side:
        side.step()  # It makes the optimizer's state and, on our side, counts what the blocks could keep.
        with card.counting() as counts:
            side.step()
        return {
            "tflop": counts.flops / 1e12,
            "peak_gib": counts.peak / GIB,
            "traffic_gb": counts.traffic / 1e9,
            "launches": counts.launches,
            "syncs": counts.syncs,
            **side.facts(),
        }


def count(job: Job) -> dict[str, Any]:
    card = install(gib=job.card_gb)
    found: dict[str, Any] = {"free_gib": card.free / GIB, "theirs": {}}
    with at_full_size(card):
        with noting_levels() as found["levels"]:
            found["ours"] = steady_step(card, ours(job, CUDA, memory="auto"))
        card.gib = _UNLIMITED_GIB  # So that a setting that does not fit shows by how much.
        for setting in job.peer.settings:
            free_memory()
            assert card.used < GIB // 100, f"{card.used / GIB:.2f} GiB were left on the card."
            found["theirs"][str(setting)] = steady_step(card, theirs(job, CUDA, setting))
    return found


def main(name: str, file: str) -> None:
    JOBS[name].peer.put_on_path()
    logging.disable(logging.INFO)
    Path(file).write_text(json.dumps(count(JOBS[name])))


main(*sys.argv[1:])
