"""What a run did and did not use. No fallback is silent."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

# Control characters but tab and line feed, and those that break a line or reverse its direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

DETAILS = "How it ran:"
"""The page folds away what follows this line."""


def printable(text: str) -> str:
    """`text` without the lone surrogates that undecodable file names and JSON escapes can bring."""
    return text.encode(errors="replace").decode()


def escaped(text: str) -> str:
    """`text` for a terminal: what it would obey, such as an escape sequence in a file's name, is spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], printable(text))


def one_line(text: str) -> str:
    """`escaped`, for a name that must not start a line of its own."""
    return escaped(text).replace("\n", r"\n")


@dataclass
class Report:
    engaged: dict[str, str] = field(default_factory=dict)
    """Feature to how it ran."""
    not_engaged: dict[str, str] = field(default_factory=dict)
    """Feature to why not."""
    notes: list[str] = field(default_factory=list)
    defaults: dict[str, object] = field(default_factory=dict)
    """What the settings that were left to the model became, by their public names."""

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def add(self, other: "Report") -> None:
        """Of one more sample of the same job."""
        self.engaged |= other.engaged
        self.not_engaged |= other.not_engaged
        for sentence in other.notes:
            self.note(sentence)

    def summary(self, *outcome: str) -> list[str]:
        """What the user must know: faults, then the outcome, then the defaults."""
        unused = [f"{name}: not used, {why}" for name, why in self.not_engaged.items()]
        defaults = ", ".join(f"{name} {_short(value)}" for name, value in self.defaults.items())
        return [*self.notes, *unused, *outcome, *([f"Defaults: {defaults}"] if defaults else [])]

    def details(self) -> list[str]:
        return [f"{name}: {how}" for name, how in self.engaged.items()]

    def lines(self) -> list[str]:
        return [*self.summary(), *self.details()]

    def text(self, *outcome: str) -> str:
        return with_details(self.summary(*outcome), self.details())

    def as_json(self) -> dict[str, object]:
        return {"engaged": self.engaged, "not_engaged": self.not_engaged, "notes": self.notes}


def with_details(summary: Sequence[str], details: Sequence[str]) -> str:
    return "\n".join([*summary, *(["", DETAILS, *details] if details else [])]).lstrip("\n")


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
