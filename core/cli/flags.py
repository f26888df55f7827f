"""Flags from declared settings, and the values that they were given."""

from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..paths import clean_path
from ..settings.declaring import Setting, declared

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "FILE"}

BY_EPOCHS = {name: f"{name}_epochs" for name in ("save_every", "preview_every", "validate_every")}
_RIVALS = {"steps": "epochs", "warmup_steps": "warmup_ratio", "resolution": "resolutions", **BY_EPOCHS}
REPLACES = {
    "lora": "lora_strength",
    "low_noise_lora": "low_noise_lora_strength",
    **_RIVALS,
    **{second: first for first, second in _RIVALS.items()},
}
"""A flag overrides its own key in a config, and this one."""


def path(text: str) -> Path:
    """Takes pasted Windows paths too, but a name that exists as typed is left alone."""
    try:
        cleaned = clean_path(text)
    except KilnError as error:
        raise ArgumentTypeError(str(error).rstrip(".")) from error
    return Path(text) if cleaned != Path(text) and Path(text).exists() else cleaned


class Once(Action):
    """For a flag that a user may well repeat in the hope of getting both."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) is not self.default:
            parser.error(f"{flag} is given twice: give one, and run the command again for the other")
        setattr(args, self.dest, value)


def add_flags(group: Any, settings: type, *names: str, **more: Any) -> None:
    """A flag that is not passed is None, so that the setting keeps its own default. `more` goes to argparse.

    With no `names`, every declared setting gets one.
    """
    for name in names or declared(settings):
        about = declared(settings)[name]
        details: dict[str, Any] = {"help": _help(about)}
        if about.kind is bool:
            details |= {"action": BooleanOptionalAction, "default": None}
        elif about.choices:
            details |= {"choices": about.choices}
        else:
            details |= {"type": path if about.kind is Path else about.kind, "metavar": _METAVARS[about.kind]}
        group.add_argument(flag_of(about.public), **details | more)


def flag_of(name: str) -> str:
    return f"--{name}".replace("_", "-")


def _help(about: Setting) -> str:
    default = about.default
    if default is None:
        default = about.unset
    elif default is True:
        default = "on"
    return f"{about.help} Default: {default}." if default else about.help


def given(args: Namespace, settings: type) -> dict[str, Any]:
    """By field, the declared settings whose flags were passed."""
    values = {name: getattr(args, about.public, None) for name, about in declared(settings).items()}
    return {name: value for name, value in values.items() if value is not None}
