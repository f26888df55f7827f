"""`framekiln`: parses the command, runs it, and turns a user's mistake into one sentence."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from ..errors import KilnError, explained
from . import cache, calibrate, check, dataset, demo, quantize, sample, train, world
from .display import Bars

COMMANDS = {
    "demo": demo,
    "dataset": dataset,
    "cache": cache,
    "check": check,
    "train": train,
    "sample": sample,
    "calibrate": calibrate,
    "quantize": quantize,
    "world": world,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help).\n")


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="framekiln", description="Cache datasets, train LoRAs and sample.", allow_abbrev=False)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return root


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        # Whatever a library prints must not end up in the JSON.
        with explained(), redirect_stdout(sys.stderr), Bars() as progress:
            outcome = COMMANDS[args.command].run(args, progress)
    except KilnError as error:
        print(f"framekiln: {' '.join(str(error).split(chr(10)))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("framekiln: cancelled; run the same command again to go on from what was saved.", file=sys.stderr)
        return 130
    text = json.dumps(outcome.fields) if args.json else outcome.text
    encoding = sys.stdout.encoding or "utf-8"
    if text:
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return outcome.status
