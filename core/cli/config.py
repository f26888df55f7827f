"""A command's flags from a file: --config, or the one that a run keeps so that --run alone goes on."""

import os
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace, _AppendAction
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..errors import KilnError, brief
from ..settings.dataset import DatasetOptions
from ..settings.declaring import declared
from ..settings.model import TINY_MODELS
from ..settings.stock import EXPERT_SUFFIXES, TINY_STOCK
from ..settings.train import TrainSettings
from ..train.run.config import DATASET, FILE, FORMAT, UNKNOWN, flag_name, lacks, write_config
from .flags import REPLACES, path

_WRITTEN_TO = ("run", "cache_dir")
_EXPERTS_RUN = re.compile(rf"(.*)(?:{'|'.join(EXPERT_SUFFIXES)})(-[0-9]+)?", re.DOTALL)


@dataclass
class Reading:
    """What a file gave."""

    file: Path | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    """By key of another trainer's file, why it has no effect."""
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for key, reason in self.unused.items():
            by_reason.setdefault(reason, []).append(key)
        return [*self.notes, *(f"Not used: {', '.join(keys)} ({reason})." for reason, keys in by_reason.items())]


class Config:
    def __init__(self, parser: ArgumentParser, training: Collection[str], apart: Collection[str] = ()) -> None:
        """From now on the parser requires no flag, and one that is not passed is None.

        `training` are the keys of `train`. A command passes over those for which it has no flag, and those
        that are `apart`, as its flags of these names mean something else.
        """
        self._training = training
        self._actions = {key: each for key, each in actions_of(parser).items() if key in training and key not in apart}
        self._defaults = {action.dest: action.default for action in self._actions.values()}
        self._required = [key for key, action in self._actions.items() if action.required]
        for action in parser._actions:
            if action.dest in self._defaults:
                action.required, action.default = False, None
                action.nargs = action.nargs if action.option_strings else "?"
        about = f"A run's {FILE}, flags as JSON or TOML, or a kohya or musubi-tuner training TOML. Flags here win."
        parser.add_argument("--config", "--config_file", type=path, metavar="FILE", help=about)

    def complete(self, args: Namespace) -> Reading:
        """Gives each flag that was not passed the file's value, or else its default."""
        passed = {name for name, value in vars(args).items() if value is not None}
        passed |= {REPLACES[name] for name in passed & REPLACES.keys()}
        reading = self._reading(args)
        flags = dict(reading.flags)
        args.config_keys = _table(flags.pop(DATASET, None), DATASET, reading.file)
        unknown = _table(flags.pop(UNKNOWN, None), UNKNOWN, reading.file)
        stored = dict(self._parsed(flags, reading.file)) if reading.file else {}
        for name, default in self._defaults.items():
            if getattr(args, name) is None:
                setattr(args, name, default if name in passed else stored.get(name, default))
        lacking = {key: why for key, why in unknown.items() if key not in passed and self._takes(key)}
        if lacking:
            remedy = (
                "give that"
                if reading.file and reading.file.name != FILE
                else f'give that, or do without and delete "{UNKNOWN}" there'
            )
            raise KilnError(f"{reading.file} lacks {lacks(lacking)}: {remedy}.")
        if missing := self._missing(args):
            alone = ", or --run alone to go on" if "run" in self._actions else ""
            raise KilnError(f"{args.command} lacks {' and '.join(missing)}: give that here or in --config{alone}.")
        return reading

    def save(self, args: Namespace, dataset: DatasetOptions, settings: TrainSettings, folder: Path) -> None:
        whole = {about.public for kind in (DatasetOptions, TrainSettings) for about in declared(kind).values()}
        others = {}
        for key, action in self._actions.items():
            value = getattr(args, action.dest)
            if key not in (*whole, "source", "preview") and value not in (None, self._defaults[action.dest]):
                others[key] = not value if action.const is False else value
        others["model"] = args.model if args.model in (*TINY_MODELS, TINY_STOCK) else path(args.model)
        others.pop("warmup_ratio", None)  # It has become steps, which stay when the run is made longer.
        if not args.source.is_dir() or dataset.reference_folders or dataset.config_keys:
            others["relative_to"] = args.relative_to or Path.cwd()
        write_config(folder, dataset, settings, others)

    def _takes(self, key: str) -> bool:
        return key in self._actions or key not in self._training

    def _missing(self, args: Namespace) -> list[str]:
        missing = [flag_name(key) for key in self._required if getattr(args, self._actions[key].dest) is None]
        if "steps" in self._actions and not args.epochs and args.steps is None:
            missing.append("--steps or --epochs")
        return missing

    def _reading(self, args: Namespace) -> Reading:
        """A command that is whole by itself takes nothing from its run."""
        if args.config:
            return self._of_run(args.config, args) if args.config.is_dir() else self._of_file(args.config, args)
        if not getattr(args, "run", None) or not self._missing(args):
            return Reading()
        origins = [args.run, *(file.absolute().parents[:2] if (file := getattr(args, "fork_from", None)) else ())]
        if origin := next(filter(_run_folder, origins), None):
            reading = self._of_run(origin, args)
            named = "run" in self._actions and _EXPERTS_RUN.fullmatch(os.path.abspath(args.run))
            if named and reading.flags.get("low_noise_model"):
                args.run, args.fork_number = Path(named[1]), named[2] or ""  # Two experts' runs go on together.
            return reading
        if getattr(args, "source", None):
            return Reading()
        raise _no_run(args.run)

    def _of_run(self, name: Path, args: Namespace) -> Reading:
        if not (folder := _run_folder(name)):
            raise _no_run(name)
        if (folder / FILE).is_file():
            return self._of_file(folder / FILE, args)
        from .older_runs import recorded_flags

        return Reading(folder, *recorded_flags(folder))

    def _of_file(self, file: Path, args: Namespace) -> Reading:
        from .documents import read_table
        from .kohya.translate import is_kohyas, translate

        if not file.exists() and (named := Path(f"{file}.toml")).is_file():  # kohya's trainers add the suffix.
            file = named
        notes: list[str] = []
        table = read_table(file, notes)
        if is_kohyas(table, file):
            keys = translate(table, file, args, self._training)
            return Reading(file, keys.flags, keys.unused, [*notes, *keys.notes])
        if str(table.pop("format", FORMAT)) != str(FORMAT):
            raise KilnError(f"{file} is not in a format that this Framekiln knows: update Framekiln.")
        return Reading(file, table, notes=notes)

    def _parsed(self, flags: dict[str, Any], file: Path) -> Iterator[tuple[str, Any]]:
        for written, value in flags.items():
            key = written.replace("-", "_")
            if key not in self._training:
                near = "".join(f", perhaps as {name}" for name in get_close_matches(key[:64], self._training, 1))
                raise KilnError(f"{file} holds {written[:60]!r}, which is no flag of this command: correct it{near}.")
            if value is None or not (action := self._actions.get(key)):
                continue
            try:
                parsed = _as_flag(action, value)
            except (ValueError, ArgumentTypeError) as error:
                raise KilnError(f"In {file}, {key} is {repr(value)[:80]} ({brief(error)}): correct it.") from error
            yield action.dest, parsed if key in _WRITTEN_TO else _found(key, parsed, file.parent)


def actions_of(parser: ArgumentParser) -> dict[str, Action]:
    """By key in a file. Of two flags for one value, the first."""
    first = {action.dest: action for action in reversed(parser._actions) if action.dest not in ("help", "json")}
    names = {next(iter(action.option_strings), action.dest): action for action in reversed(first.values())}
    return {name.removeprefix("--").replace("-", "_"): action for name, action in names.items()}


def _run_folder(name: Path) -> Path | None:
    """That of the name, or else the first of two experts'."""
    whole = os.path.abspath(name)
    folders = (name, *(Path(whole + suffix) for suffix in EXPERT_SUFFIXES))
    return next((each for each in folders if (each / FILE).is_file() or (each / "settings.json").is_file()), None)


def _no_run(folder: Path) -> KilnError:
    return KilnError(
        f"{folder} has no {FILE}, which a run writes when it starts: "
        "name a run's folder, or give the command's other flags."
    )


def _table(value: Any, name: str, file: Path | None) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        hint = ", and give the folder as source" if name == DATASET else ""
        raise KilnError(f"In {file}, {name} is {repr(value)[:80]}: make it a table{hint}.")
    return value or {}


def _as_flag(action: Action, value: Any) -> Any:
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
    if action.type is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    parsed = action.type(str(value)) if callable(action.type) else str(value)
    if action.choices and parsed not in action.choices:
        raise ValueError(f"it must be one of {', '.join(action.choices)}")
    return parsed


def _found(key: str, value: Any, home: Path) -> Any:
    """A relative path that leads nowhere from the current folder may count from the file's."""
    if isinstance(value, list):
        return [_found(key, each, home) for each in value]
    is_path = isinstance(value, Path) or (key == "model" and value not in (*TINY_MODELS, TINY_STOCK))
    if is_path and not os.path.exists(value) and os.path.exists(home / value):
        return type(value)(home / value)
    return value
