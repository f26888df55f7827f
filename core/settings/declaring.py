"""Declaring a setting once. Its check, its node input and its flag all follow from the dataclass field."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args

from ..limits import one_of, within


@dataclass(frozen=True)
class Setting:
    default: Any
    help: str
    low: float | None = None
    high: float | None = None
    choices: Sequence[str] = ()
    step: float | None = None
    """Of a node's widget."""
    unset: str = "the model's default"
    """What None stands for. In a node that is 0, as a widget cannot be empty."""
    name: str = ""
    kind: type = str
    """Both come from the field."""


def setting(default: Any, help: str, low: float | None = None, high: float | None = None, **more: Any) -> Any:
    """A dataclass field. `more` is as for `Setting`."""
    return field(default=default, metadata={"setting": Setting(default, help, low, high, **more)})


@cache
def declared(settings: type) -> dict[str, Setting]:
    found = {}
    for entry in fields(settings):
        if "setting" in entry.metadata:
            kinds: Any = get_args(entry.type) if isinstance(entry.type, UnionType) else [entry.type]
            kind = next(kind for kind in kinds if kind is not NoneType)
            found[entry.name] = replace(entry.metadata["setting"], name=entry.name, kind=kind)
    return found


def check(settings: Any) -> None:
    """Refuses a value outside its range or its choices, by name."""
    kind: Any = type(settings)
    for name, about in declared(kind).items():
        if about.choices:
            one_of(name, getattr(settings, name), about.choices)
        elif about.low is not None and about.high is not None:
            within(name, getattr(settings, name), about.low, about.high)
