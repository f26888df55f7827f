"""A command's flags as a file: what --config reads, and what a run keeps so that --run alone goes on."""

import json
import os
import tomllib
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace, _AppendAction
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..errors import KilnError, brief
from ..files import write_json
from ..held import patiently
from ..settings.model import TINY_MODELS
from ..settings.stock import EXPERT_SUFFIXES, TINY_STOCK
from .flags import path

FORMAT = 1
FILE = "command.json"

_MAX_BYTES = 1 << 20
_NOT_KEPT = ("run", "device", "prune")
"""They belong to one start of a run."""
_REPLACES = {"lora": "lora_strength", "low_noise_lora": "low_noise_lora_strength", "steps": "epochs", "epochs": "steps"}
"""A flag overrides its own key in the file, and this one."""


class Config:
    def __init__(self, parser: ArgumentParser) -> None:
        """For the parser's flags so far. From now on none is required, and one that is not passed is None."""
        self._actions = {_key(action): action for action in parser._actions if action.dest != "help"}
        self._defaults = {action.dest: action.default for action in self._actions.values()}
        for action in self._actions.values():
            action.required, action.default = False, None
            action.nargs = action.nargs if action.option_strings else "?"
        about = f"Flags as JSON or TOML, such as a run's {FILE}. Those given here win."
        parser.add_argument("--config", type=path, metavar="FILE", help=about)

    def complete(self, args: Namespace) -> None:
        """Gives each flag that was not passed the file's value, or else its default."""
        passed = {name for name, value in vars(args).items() if value is not None}
        passed |= {_REPLACES[name] for name in passed & _REPLACES.keys()}
        stored = dict(self._read(args.config)) if args.config else {}
        if args.run and not args.source and not args.config:
            stored = self._of_run(args)
        for name, default in self._defaults.items():
            if getattr(args, name) is None:
                setattr(args, name, default if name in passed else stored.get(name, default))

    def save(self, args: Namespace, folder: Path) -> None:
        flags = {}
        for key, action in self._actions.items():
            value = getattr(args, action.dest)
            if key not in _NOT_KEPT and value not in (None, self._defaults[action.dest]):
                flags[key] = not value if action.const is False else _portable(key, value)
        write_json(folder / FILE, {"format": FORMAT, **flags})

    def _of_run(self, args: Namespace) -> dict[str, Any]:
        """Two experts' runs go on together, by their common name or by either's own."""
        name = os.path.abspath(args.run)
        files = (Path(name + suffix, FILE) for suffix in ("", *EXPERT_SUFFIXES))
        if not (file := next(filter(Path.is_file, files), None)):
            raise KilnError(
                f"{args.run} has no {FILE}, which the command line writes when a run starts: "
                "give SOURCE, --model and the run's other flags."
            )
        stored = dict(self._read(file))
        if stored.get("low_noise_model") and str(file.parent) == name:
            args.run = Path(next((name.removesuffix(end) for end in EXPERT_SUFFIXES if name.endswith(end)), name))
        return stored

    def _read(self, file: Path) -> Iterator[tuple[str, Any]]:
        for key, value in _table(file).items():
            if not (action := self._actions.get(key.replace("-", "_"))):
                near = "".join(f", perhaps as {name}" for name in get_close_matches(key, self._actions, 1))
                raise KilnError(f"{file} holds {key[:60]!r}, which is no flag of this command: correct it{near}.")
            try:
                yield action.dest, _parsed(action, value)
            except (ValueError, ArgumentTypeError) as error:
                raise KilnError(f"In {file}, {key} is {repr(value)[:80]} ({brief(error)}): correct it.") from error


def _key(action: Action) -> str:
    return next(iter(action.option_strings), action.dest).removeprefix("--").replace("-", "_")


def _table(file: Path) -> dict[str, Any]:
    with patiently(lambda: file.open("rb")) as stream:
        data = stream.read(_MAX_BYTES)
    try:
        table = tomllib.loads(data.decode("utf-8-sig")) if file.suffix.lower() == ".toml" else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{file} is neither JSON nor a .toml file that parses ({brief(error)}): correct it.") from error
    if not isinstance(table, dict):
        raise KilnError(f"{file} holds no table of flags: give one such as a run's {FILE}.")
    if table.pop("format", FORMAT) != FORMAT:
        raise KilnError(f"{file} is not in a format that this Framekiln knows: update Framekiln.")
    return table


def _parsed(action: Action, value: Any) -> Any:
    """As the flag would have left it."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("it must be true or false")
        return value if action.const is not False else not value  # --no-cudnn stores False.
    if isinstance(action, _AppendAction):
        return [_one(action, each) for each in (value if isinstance(value, list) else [value])]
    return _one(action, value)


def _one(action: Action, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("it must be one text or number")
    parsed = action.type(str(value)) if callable(action.type) else str(value)
    if action.choices and parsed not in action.choices:
        raise ValueError(f"it must be one of {', '.join(action.choices)}")
    return parsed


def _portable(key: str, value: Any) -> Any:
    """Whole paths, so that the file works from any folder. A name in ComfyUI's model folders stays a name."""
    if isinstance(value, list):
        return [_portable(key, each) for each in value]
    if key == "model" and value not in (*TINY_MODELS, TINY_STOCK):
        value = path(value)
    if isinstance(value, Path):
        return str(value.absolute() if value.exists() else value)
    return value
