"""A training step on the host's own Wan 2.1 1.3B, two blocks deep, beside the host's Train LoRA node.

Both take the same file, layers, rank, precision, optimizer and checkpointing. The node runs with and without its
bypass mode, and each figure is against the better of the two. Each trainer has a process, and they take turns.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import harness
import native

TRAINERS = ("framekiln", "host", "host_bypass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="in pixels")
    parser.add_argument("--frames", type=int, default=33 if harness.DEVICE.type == "cuda" else 1)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    sizes = {name: getattr(options, name) for name in ("side", "frames", "rank")}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        workers, gradients = {}, {}
        for name in TRAINERS:
            (folder := Path(scratch, name)).mkdir()
            worker = stack.enter_context(native.host(folder, "stock_train_worker.py")) or sys.exit(1)
            workers[name] = worker
            gradients[name] = worker.call("start", trainer=name, file=f"{scratch}/wan.safetensors", **sizes)
        seconds = harness.interleaved({name: partial(w.call, "step") for name, w in workers.items()}, options.rounds)
        peaks = {name: worker.call("measured_step") for name, worker in workers.items()}
    ours, *peers = TRAINERS
    error = max(harness.relative_error(gradients[ours], gradients[peer]) for peer in peers)
    assert error < (0.05 if harness.DEVICE.type == "cuda" else 1e-4), f"the gradients differ by {error}"
    harness.finish(
        speedup=min(seconds[peer] for peer in peers) / seconds[ours],
        memory_ratio=peaks[ours] / min(peaks[peer] for peer in peers),
        seconds=seconds,
        step_megabytes={name: peak / 1e6 for name, peak in peaks.items()},
        gradient_error=error,
        **sizes,
    )


if __name__ == "__main__":
    main()
