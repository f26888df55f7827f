"""A training TOML's keys while they are translated. Each ends up in a flag, or is named with a reason."""

import os
import reprlib
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...data.notes import Notes
from ...data.sources import schema
from ...data.sources.locate import Locator
from ...errors import KilnError
from ...paths import ANYWHERE
from ...settings.dataset import DatasetOptions
from ...settings.declaring import declared
from ...settings.train import TrainSettings

SAME_THERE = "the trainer does not use it with these settings either"
_SETTINGS = {about.public: about for kind in (DatasetOptions, TrainSettings) for about in declared(kind).values()}


class Keys:
    def __init__(self, values: dict[str, Any], file: Path, args: Namespace) -> None:
        self.left = values
        """Those that are not dealt with yet."""
        self.file = file
        self.args = args
        """The command line, which wins."""
        self.flags: dict[str, Any] = {}
        self.unused: dict[str, str] = {}
        self.notes: list[str] = []
        self.assumed: list[str] = []
        """The trainer's defaults that apply, in words."""

    def passed(self, flag: str) -> Any:
        """On the command line, or under our own name in the file."""
        value = getattr(self.args, flag, None)
        return self.left.get(flag) if value is None else value

    def has(self, key: str) -> bool:
        """GUIs write an empty value for a field that was left blank."""
        return self.left.get(key) not in (None, "", [])

    def take(self, key: str, parse: schema.Parser = schema.text, default: Any = None) -> Any:
        if not self.has(key):
            return default
        value = self.left.pop(key)
        try:
            return parse(value)
        except ValueError as error:
            raise KilnError(f"{self.file} has {key} = {reprlib.repr(value)}: make it {error}.") from None

    def switch(self, key: str) -> bool:
        """One that is off stays, to be named as such."""
        return self.left.get(key) is not False and self.take(key, schema.flag, False)

    def move(self, key: str, flag: str, default: Any = None) -> None:
        """To a setting of the same meaning. `default` is the trainer's, where it is not ours."""
        if self.has(key):
            self.flags[flag] = self.take(key, parser_of(flag))
        elif default is not None:
            self.assume(key, flag, default)

    def assume(self, key: str, flag: str, default: Any) -> None:
        self.flags[flag] = default
        if self.passed(flag) is None:
            self.assumed.append(f"{key} = {default}")

    def drop(self, reason: str, *keys: str) -> None:
        for key in filter(self.has, keys):
            del self.left[key]
            self.unused[key] = reason

    def path(self, key: str) -> str | None:
        return self.take(key, self.locate)

    def locate(self, value: Any) -> str:
        """From the current folder, as the trainers do, or else near the file. As written if it is nowhere."""
        locator = Locator(self.file, [self.file.parent], ANYWHERE, guesses := Notes(self.file.parent))
        written = locator.clean(schema.text(value))
        found = None if os.path.exists(written) else locator.find(written, os.path.exists)
        self.notes += guesses.warnings()
        return str(found or written)


def parser_of(flag: str) -> schema.Parser:
    about = _SETTINGS[flag]
    if about.kind is bool:
        return schema.flag
    assert about.low is not None and about.high is not None
    return whole(int(about.low), int(about.high)) if about.kind is int else number(about.low, about.high)


def whole(least: int, most: int) -> schema.Parser:
    return lambda value: schema.whole(least, most)(_unquoted(value))


def number(least: float, most: float) -> schema.Parser:
    return lambda value: schema.number(least, most)(_unquoted(value))


def _unquoted(value: Any) -> Any:
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def listed(parse: schema.Parser) -> schema.Parser:
    return lambda value: [parse(each) for each in (value if isinstance(value, list) else [value])]


def arguments(value: Any) -> dict[str, str]:
    """`["name=value", ...]`, as network_args and optimizer_args are."""
    words: Iterable[Any] = value.split() if isinstance(value, str) else value if isinstance(value, list) else [value]
    pairs = [word.partition("=") if isinstance(word, str) else ("", "", "") for word in words if word != ""]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError('a list such as ["name=value", "other=value"]')
    return {name.strip(): text.strip() for name, _, text in pairs}
