"""Flags from declared settings, and the values that they were given."""

from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..paths import clean_path
from ..settings.declaring import declared

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "FILE"}


def path(text: str) -> Path:
    """Takes pasted Windows paths too, but a name that exists as typed is left alone."""
    try:
        cleaned = clean_path(text)
    except KilnError as error:
        raise ArgumentTypeError(str(error).rstrip(".")) from error
    return Path(text) if cleaned != Path(text) and Path(text).exists() else cleaned


def add_flags(group: Any, settings: type, *names: str, prefix: str = "", **more: Any) -> None:
    """A flag that is not passed is None, so that the setting keeps its own default. `more` goes to argparse."""
    for name in names:
        about = declared(settings)[name]
        default = about.unset if about.default is None else "on" if about.default is True else about.default
        details: dict[str, Any] = {"help": f"{about.help} Default: {default}." if default else about.help}
        if about.kind is bool:
            details |= {"action": BooleanOptionalAction if about.default else "store_true", "default": None}
        elif about.choices:
            details |= {"choices": about.choices}
        else:
            details |= {"type": path if about.kind is Path else about.kind, "metavar": _METAVARS[about.kind]}
        group.add_argument(f"--{prefix}{name}".replace("_", "-"), **details | more)


def given(args: Namespace, settings: type) -> dict[str, Any]:
    """The fields of a dataclass for which a flag of the same name was passed."""
    return {f.name: value for f in fields(settings) if (value := getattr(args, f.name, None)) is not None}
