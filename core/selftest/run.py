"""Running the checks. One that crashes has failed, and the rest go on."""

import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch

from ..accel import residency
from ..accel.hardware import describe
from ..devices import dtype_name
from ..errors import KilnError
from ..progress import Progress, silent
from .bench import Bench, CannotRunError, FaultError
from .checks import CHECKS, Check
from .privacy import anonymous
from .results import Findings, Result, describe_machine

LAST_COMPILE_SECONDS = 80
"""No compiling starts later than this, so that the whole takes about two minutes."""
_ERROR_LENGTH = 400
_PACK = Path(__file__).resolve().parents[2]
_OURS = ("core", "kernels", "nodes")


def self_test(
    device: torch.device,
    progress: Progress = silent,
    *,
    only: Collection[str] = (),
    more: Sequence[Check] = (),
    host: Mapping[str, str] | None = None,
) -> Findings:
    """Checks that are named in `only` run however long they take. The host adds `more`, and its versions."""
    checks = _chosen([*CHECKS, *more], only)
    began = time.monotonic()
    residency.make_room(residency.indexed(device))  # Idle models would bear on the times and on the memory.
    hardware = describe(device)
    results: list[Result] = []
    cancels: list[BaseException] = []

    def tick(stage: str = "", done: int = 0, total: int = 0) -> None:
        try:
            progress("Self-Test", len(results), len(checks))
        except BaseException as cancel:
            cancels.append(cancel)
            raise

    bench = Bench(hardware, tick)
    machine = describe_machine(hardware, dtype_name(bench.dtype), host or {})
    try:
        # The host runs nodes in inference mode. Building a network draws from the global generator.
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
            for check in checks:
                tick()
                why = None if only else _too_long(check, device, time.monotonic() - began)
                results.append(Result(check.name, skipped=why) if why else _outcome(check, bench))
                if cancels:  # It may be any exception, and so look like a crash or be taken for one by a fallback.
                    raise cancels[0]
                bench.clear()
    finally:
        cancels.clear()
        bench.clear()
    tick()
    return Findings(results, str(hardware), machine, time.monotonic() - began)


def _chosen(checks: Sequence[Check], only: Collection[str]) -> list[Check]:
    names = [check.name for check in checks]
    if unknown := [name for name in only if name not in names]:
        raise KilnError(f"Self-Test has no check {unknown[0][:40]!r}: choose from {', '.join(names)}.")
    return sorted((check for check in checks if check.name in (only or names)), key=lambda check: check.compiles)


def _too_long(check: Check, device: torch.device, seconds: float) -> str | None:
    remedy = f"to run it alone, use `framekiln selftest --only {check.name}`"
    if check.compiles and device.type == "cpu":
        return f"on a CPU it takes a C++ compiler and minutes; {remedy}"
    if check.compiles and seconds > LAST_COMPILE_SECONDS:
        return f"too little of the two minutes was left to compile; {remedy}"
    return None


def _outcome(check: Check, bench: Bench) -> Result:
    bench.figures = {}
    began = time.monotonic()
    fault = None
    try:
        check.run(bench)
    except CannotRunError as reason:
        return Result(check.name, skipped=anonymous(str(reason)))
    except FaultError as error:
        fault = anonymous(str(error))
    except Exception as error:
        fault = _crash(error)
    return Result(check.name, bench.figures | {"seconds": time.monotonic() - began}, fault)


def _crash(error: Exception) -> str:
    """The place is the last in our own code, by its module, which is the same on every machine."""
    place = ""
    for frame in traceback.extract_tb(error.__traceback__):
        if (file := Path(frame.filename).resolve()).is_relative_to(_PACK) and file.parts[len(_PACK.parts)] in _OURS:
            place = f" in {'.'.join(file.relative_to(_PACK).with_suffix('').parts)}, line {frame.lineno}"
    text = " ".join(anonymous(str(error)).split())[:_ERROR_LENGTH]
    return f"It crashed with {type(error).__name__}{place}: {text or 'no message'}"
