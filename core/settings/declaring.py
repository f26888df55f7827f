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
    unset: str = "the model's own"
    """What None stands for."""
    blank: int | str = 0
    """What stands for None in a node, as a widget cannot be empty."""
    title: str = ""
    """In an error message. By default the public name."""
    public: str = ""
    """The name of the node input and of the flag. By default the field's."""
    kind: type = str
    """Comes from the field."""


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
            about = entry.metadata["setting"]
            public = about.public or entry.name
            found[entry.name] = replace(about, public=public, title=about.title or public, kind=kind)
    return found


def check(settings: Any) -> None:
    """Refuses a value outside its range or its choices, by name."""
    kind: Any = type(settings)
    for name, about in declared(kind).items():
        if about.choices:
            one_of(about.title, getattr(settings, name), about.choices)
        elif about.low is not None and about.high is not None:
            within(about.title, getattr(settings, name), about.low, about.high)


def filled_in(asked: Any, filled: Any) -> dict[str, object]:
    """The settings that are None in `asked`, as `filled` has them, by their public names."""
    kind: Any = type(asked)
    return {
        about.public: getattr(filled, name)
        for name, about in declared(kind).items()
        if getattr(asked, name) is None and getattr(filled, name) is not None
    }
