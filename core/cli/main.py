"""`framekiln`: parses the command, runs it, and turns a user's mistake into one sentence."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import NoReturn, TextIO

from ..errors import KilnError, explained
from ..report import escaped, one_line
from . import cache, calibrate, check, compare, dataset, decode, demo, lora, quantize, sample, selftest, train, world
from .config import Config, Reading, actions_of
from .display import Bars, CommandResult

COMMANDS = {
    "demo": demo,
    "dataset": dataset,
    "cache": cache,
    "check": check,
    "train": train,
    "compare": compare,
    "sample": sample,
    "decode": decode,
    "lora": lora,
    "calibrate": calibrate,
    "quantize": quantize,
    "world": world,
    "selftest": selftest,
}
_CONFIGURED = {"dataset": (), "cache": (), "check": (), "train": (), "compare": ("run", "seed", "steps", "frames")}
"""They take --config, but not for these flags."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)} (see {self.prog} --help).\n")


class _AsText(io.TextIOBase):
    """Standard error, for lines that may hold a user's names."""

    def write(self, text: str) -> int:
        sys.stderr.write(escaped(text))
        return len(text)

    def flush(self) -> None:
        sys.stderr.flush()


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="framekiln", description="Cache datasets, train LoRAs and sample.", allow_abbrev=False)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
    training = actions_of(commands.choices["train"]).keys()
    for name, apart in _CONFIGURED.items():
        commands.choices[name].set_defaults(flags=Config(commands.choices[name], training, apart))
    return root


def _run(args: argparse.Namespace, progress: Bars) -> CommandResult:
    """What there is to say about a config is said first, while there is still time to stop."""
    reading = args.flags.complete(args) if args.command in _CONFIGURED else Reading()
    lines = reading.lines()
    if lines and os.environ.get("RANK", "0") == "0":
        print("\n".join(map(one_line, lines)))
    outcome = COMMANDS[args.command].run(args, progress)
    if lines and outcome.fields:
        outcome.fields.update(notes=[*lines, *outcome.fields.get("notes", ())], unused_keys=reading.unused)
    return outcome


@contextmanager
def _given_up_on(fault: type[OSError], stream: TextIO) -> Iterator[None]:
    """Python would flush the stream again as it exits, fail, and change the exit code."""
    try:
        yield
    except fault:
        with suppress(fault):
            stream.close()


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        # Whatever a library prints must not end up in the JSON.
        with explained(), redirect_stdout(_AsText()), Bars() as progress:
            outcome = _run(args, progress)
    except KilnError as error:
        print(f"framekiln: {escaped(str(error)).replace(chr(10), ' ')}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        with _given_up_on(OSError, sys.stderr):  # The terminal may have been closed.
            print("framekiln: cancelled; run the same command again to go on from what was saved.", file=sys.stderr)
        return 130
    text = json.dumps(outcome.fields) if args.json else escaped(outcome.text)
    encoding = sys.stdout.encoding or "utf-8"
    if text:
        with _given_up_on(BrokenPipeError, sys.stdout):  # As from `| head`.
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return outcome.status
