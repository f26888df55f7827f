"""Check each fast path against its reference on this machine, and time it. The report holds no paths or names."""

from argparse import ArgumentParser, Namespace

from ..requirements import MODELS, TRAINING, require
from .display import Bars, CommandResult


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, mps, ...")
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="CHECK", help="just these checks, however long they take"
    )


def run(args: Namespace, progress: Bars) -> CommandResult:
    require(*TRAINING, *MODELS)
    from ..devices import pick_device
    from ..selftest.run import self_test

    findings = self_test(pick_device(args.device), progress, only=args.only)
    return CommandResult(findings.describe(), findings.as_json(), 0 if findings.passed else 1)
