"""Our LoRA step beside sd-scripts' (Anima) and musubi-tuner's (HunyuanVideo 1.5).

SD_SCRIPTS_PATH and MUSUBI_PATH name their checkouts. It checks that the sides agree, counts both at full size on the
stand-in card, and times them with a few blocks. With --full-depth it times the whole models on a GPU instead.
"""

import argparse
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

from harness import DEVICE, finish
from kohya_agreement import agreement
from kohya_counts import counts
from kohya_jobs import JOBS, Job
from kohya_timing import at_full_depth, with_few_blocks


def parts(job: Job, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    yield {"errors": agreement(job)}
    if arguments.full_depth:
        for mode in arguments.full_depth:
            timed = at_full_depth(job, compiled=mode == "compiled")
            yield {f"{mode}_speedup": timed.pop("speedup"), mode: timed}
        return
    counted = counts(job)
    levels = counted.pop("levels")
    yield {"flops_ratio": counted.pop("flops_ratio"), "counts": counted}
    if not arguments.no_timing:
        setting = next(setting for setting in job.peer.settings if str(setting) == counted["their_setting"])
        timed = with_few_blocks(job, setting, levels)
        yield {"speedup": timed.pop("speedup"), "few_blocks": timed}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--no-timing", action="store_true", help="only the agreement and the counts")
    timing.add_argument("--full-depth", nargs="+", choices=("eager", "compiled"), help="needs a GPU with 24 GiB free")
    arguments = parser.parse_args()
    if arguments.full_depth and DEVICE.type != "cuda":
        parser.error("--full-depth needs a CUDA GPU, but PyTorch finds none: leave it out.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    jobs = [JOBS[name] for name in arguments.models]
    for job in jobs:
        job.peer.put_on_path()
    logging.disable(logging.INFO)
    figures: dict[str, Any] = {}
    with redirect_stdout(sys.stderr):  # The peers print.
        for job in jobs:
            for part in parts(job, arguments):
                figures |= {f"{job.name}_{key}": value for key, value in part.items()}
                print(job.name, json.dumps(part), flush=True)
    finish(**figures)


if __name__ == "__main__":
    main()
