"""Taking values from another trainer's config, so that whatever is not taken can be named."""

import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ....errors import KilnError
from ...limits import MAX_RESOLUTIONS, MAX_SUBSETS
from ...notes import Notes
from ..schema import KEYS, Parser


class Table:
    """One table of a config. `label` says where it stands, for messages."""

    def __init__(self, values: Mapping[Any, Any], path: Path, label: str = "the top level", prefix: str = "") -> None:
        self.path = path
        self.label = label
        self._values = values
        self._prefix = prefix
        self._taken: set[str] = set()
        self._children: list[Table] = []

    def get(self, name: str, parse: Parser, default: Any = None) -> Any:
        """`default` also stands for null and for empty text, which is how these trainers' forms say "not set"."""
        self._taken.add(name)
        value = self._values.get(name)
        if value is None or value == "":
            return default
        try:
            return parse(value)
        except ValueError as error:
            shown = f"{self._prefix}{name} = {reprlib.repr(value)}"
            raise KilnError(f"{self.path} has {shown} in {self.label}: make it {error}.") from None

    def peek(self, name: str) -> Any:
        """Without counting it as used."""
        return self._values.get(name)

    def settings(self, **theirs: str) -> dict[str, Any]:
        """Each keyword is a key of ours, and its value is the same key's name here."""
        values = {ours: self.get(name, KEYS[ours].parse) for ours, name in theirs.items()}
        return {ours: value for ours, value in values.items() if value is not None}

    def table(self, name: str) -> "Table":
        self._children.append(Table(self.get(name, _mapping, {}), self.path, self.label, f"{self._prefix}{name}."))
        return self._children[-1]

    def tables(self, name: str, noun: str) -> list["Table"]:
        listed = enumerate(self.get(name, _mappings, []), 1)
        tables = [Table(values, self.path, f"{noun} {number}") for number, values in listed]
        self._children += tables
        return tables

    def pass_over(self) -> None:
        """For a table that is switched off as a whole."""
        self._taken.update(self._values)

    def name_unused(self, notes: Notes) -> None:
        for name, value in self._unused():
            state = "is set but" if value else "is off or empty, and"
            notes.name(f"Key of {self.path.name} that {state} is not used", name)

    def _unused(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._values.items():
            if name in self._taken:
                continue
            shown = f"{self._prefix}{str(name)[:64]}"
            if isinstance(value, dict) and 0 < len(value) <= 200:
                yield from ((f"{shown}.{str(inner)[:64]}", part) for inner, part in value.items())
            else:
                yield shown, value
        for child in self._children:
            yield from child._unused()


def several(parse: Parser) -> Parser:
    """For resolutions: a list of values, or one."""

    def parse_all(value: Any) -> list[Any]:
        values = value if isinstance(value, list) else [value]
        if len(values) > MAX_RESOLUTIONS:
            raise ValueError(f"a list of at most {MAX_RESOLUTIONS}")
        return list(map(parse, values))

    return parse_all


def _mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ValueError("a table of keys and values")
    return value


def _mappings(value: Any) -> list[dict[Any, Any]]:
    tables = [value] if isinstance(value, dict) else value
    if not isinstance(tables, list) or len(tables) > MAX_SUBSETS or not all(isinstance(t, dict) for t in tables):
        raise ValueError(f"a list of at most {MAX_SUBSETS:,} tables")
    return tables
