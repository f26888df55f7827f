"""Our LoRA step beside sd-scripts' (Anima) and musubi-tuner's (HunyuanVideo 1.5).

SD_SCRIPTS_PATH and MUSUBI_PATH name their checkouts. It checks that the sides agree, counts both at full size on the
stand-in card, and times them with a few blocks.
"""

import argparse
import json
import logging
import sys
from contextlib import redirect_stdout
from typing import Any

from harness import DEVICE, finish
from kohya_agreement import agreement
from kohya_jobs import JOBS, Job
from kohya_steps import free_memory
from kohya_timing import at_full_depth, with_few_blocks

PARTS = ("agreement", "counts", "few_blocks", "full_depth", "full_depth_compiled")


def measure(job: Job, parts: list[str]) -> dict[str, Any]:
    figures: dict[str, Any] = {}

    def note(part: str, found: dict[str, Any], *headlines: str) -> None:
        print(job.name, part, json.dumps(found), flush=True)
        figures[part] = found
        free_memory()

    if "agreement" in parts:
        note("agreement", agreement(job))
    if "few_blocks" in parts:
        note("few_blocks", with_few_blocks(job, job.peer.settings[0]))
    for part in ("full_depth", "full_depth_compiled"):
        if part in parts:
            note(part, at_full_depth(job, compiled=part.endswith("compiled")))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3], help="full_depth needs a 24 GB GPU")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda" and any(part.startswith("full_depth") for part in arguments.parts):
        parser.error("timing at full depth needs a CUDA GPU, and there is none: leave full_depth out")
    jobs = [JOBS[name] for name in arguments.models]
    for job in jobs:
        job.peer.put_on_path()
    logging.disable(logging.INFO)
    with redirect_stdout(sys.stderr):
        figures = {job.name: measure(job, arguments.parts) for job in jobs}
    finish(**figures)


if __name__ == "__main__":
    main()
