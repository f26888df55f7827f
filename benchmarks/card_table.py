"""What fits which card, from whole jobs at their default settings."""

import json
import multiprocessing
import re
import sys
import tempfile
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from card_jobs import FAMILIES, Figures, Jobs

from framekiln.core import timing
from framekiln.core.errors import KilnError, explained
from framekiln.core.families.opening import open_model

SIZES = (8, 12, 16, 24)


class Row(NamedTuple):
    title: str
    name: str
    trains: bool = True


ROWS = (
    Row("Anima, sampling 1024 px", "anima", trains=False),
    Row("Anima, training 1024 px", "anima"),
    Row("SDXL, training 1024 px", "sdxl"),
    Row("Flux.1 in fp8, training 1024 px", "flux"),
    Row("HunyuanVideo 1.5, training 848x480x33", "hunyuan15"),
    Row("HunyuanVideo 1.5, sampling 848x480x121", "hunyuan15", trains=False),
    Row("Qwen-Image in fp8, training 1024 px", "qwen_image"),
)


def _count(jobs: Jobs, row: Row, gib: int, file: Path) -> None:
    """Timing the fast paths would take as long as the steps. On a tie they stay on."""
    jobs.card.gib, jobs = gib, replace(jobs, folder=file.parent)
    try:
        with explained(), patch.object(timing, "seconds", lambda work, device: 0.0):
            figures = jobs.training(row.name, steps=2) if row.trains else jobs.sampling(row.name)
    except KilnError as error:
        if "memory" not in str(error):
            raise
        figures = {"refused": str(error)}
    file.write_text(json.dumps(figures))


def _counted(jobs: Jobs, row: Row, gib: int) -> Figures:
    """In a fork, which leaves nothing behind and has nothing to import."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures.json")
        process = multiprocessing.get_context("fork").Process(target=_count, args=(jobs, row, gib, file))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{row.title} failed on {gib} GB, with exit code {process.exitcode}.")
        print(f"{row.title} on {gib} GB:", line := file.read_text(), file=sys.stderr)
    return json.loads(line)


def _offloaded(job: Figures) -> str:
    if blocks := re.search(r"\d+ of \d+ blocks", job["engaged"].get("dit offload", "")):
        return f", {blocks[0]} offloaded"
    streamed = re.search(r"streams ([\d.]+) GB", job["engaged"].get("memory", ""))
    return f", {float(streamed[1]) * 1e9 / 2**30:.1f} streamed" if streamed else ""


def _cells(jobs: Jobs, row: Row) -> list[str]:
    """What needs no offloading on one card is not counted on the larger ones."""
    cells = []
    for gib in SIZES:
        job = _counted(jobs, row, gib)
        if "refused" in job:
            cells.append("does not fit")
            continue
        cells.append(f"{job['peak_gib']:.1f} / {job['ram_gib']:.1f}{_offloaded(job)}")
        if not _offloaded(job):
            break
    return [row.title, *cells, *["fits"] * (len(SIZES) - len(cells))]


def table(jobs: Jobs, processes: int) -> str:
    for family in FAMILIES:  # Imports their libraries.
        model = open_model(f"tiny-{family}")
        model.check(list(model.components))
    lines = [["Peak GiB on the card / in RAM", *(f"{gib} GB" for gib in SIZES)], ["---"] * (1 + len(SIZES))]
    with ThreadPool(processes) as pool:  # A process forked from a ThreadPoolExecutor fails as it exits.
        lines += pool.map(partial(_cells, jobs), ROWS, chunksize=1)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
