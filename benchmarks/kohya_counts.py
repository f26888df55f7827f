"""FLOPs and peak memory of a step at full size, by count on the stand-in card. Nothing here is a measurement."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kohya_jobs import Job

_HERE = Path(__file__).resolve().parent


def counts(job: Job) -> dict[str, Any]:
    """Ours against the peer's setting with the fewest FLOPs that fits the card."""
    found = _from_worker(job)
    assert found["ours"]["peak_gib"] <= found["free_gib"], found
    theirs = found["theirs"]
    for run in theirs.values():
        run["fits"] = run["peak_gib"] <= found["free_gib"]
    best = min((name for name in theirs if theirs[name]["fits"]), key=lambda name: theirs[name]["tflop"])
    return {"flops_ratio": theirs[best]["tflop"] / found["ours"]["tflop"], "their_setting": best, **found}


def _from_worker(job: Job) -> dict[str, Any]:
    paths = [str(_HERE), str(_HERE.parent / "tests/support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "counts.json")
        command = [sys.executable, "-P", str(_HERE / "kohya_counts_worker.py"), job.name, str(file)]
        if subprocess.run(command, env=environment, stdout=sys.stderr, check=False).returncode:
            sys.exit("Counting on the stand-in card failed; its error is above.")
        return json.loads(file.read_text())
