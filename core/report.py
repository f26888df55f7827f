"""What a run did and did not use. No fallback is silent."""

from dataclasses import dataclass, field


def printable(text: str) -> str:
    """`text` without the lone surrogates that undecodable file names and JSON escapes can bring."""
    return text.encode(errors="replace").decode()


@dataclass
class Report:
    engaged: dict[str, str] = field(default_factory=dict)
    """Feature to how it ran."""
    not_engaged: dict[str, str] = field(default_factory=dict)
    """Feature to why not."""
    notes: list[str] = field(default_factory=list)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def lines(self) -> list[str]:
        return [
            *(f"{name}: {how}" for name, how in self.engaged.items()),
            *(f"{name}: not used, {why}" for name, why in self.not_engaged.items()),
            *self.notes,
        ]

    def as_json(self) -> dict[str, object]:
        return {"engaged": self.engaged, "not_engaged": self.not_engaged, "notes": self.notes}
