"""How what is asked for differs from what a run was trained with."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ...cache.index import Cache
from ...settings.train import FIXED, FREE_ON_RESUME, TrainSettings
from .events import CHANGE, Event
from .folder import Run
from .manifest import holds_out_the_same, other_data, recorded_order, reordered

_MOVE_VALIDATION = ("cut_below", "cut_above", "quantization")


class Asked(NamedTuple):
    settings: dict[str, Any]
    """`RunPlan.record`."""
    model: dict[str, str]
    cache: Cache


@dataclass(frozen=True)
class Changes:
    settings: dict[str, list[Any]]
    """By name, the value before and now. "quantization" counts as one."""
    model: str
    data: str
    """Both in words, and empty if the same."""
    new_validation: bool
    """Whether validation losses from now on measure something else."""

    def __len__(self) -> int:
        return len(self._phrases())

    def __str__(self) -> str:
        return " and ".join(self._phrases())

    def _phrases(self) -> list[str]:
        return [
            *(_phrase(name, *values) for name, values in self.settings.items()),
            *filter(None, (self.model, self.data)),
        ]

    @property
    def obstacle(self) -> str:
        """Why the run cannot continue with these changes. Empty if it can."""
        # The file to start from has done its work by the first step, so it may be dropped.
        fixed = [name for name, (_, now) in self.settings.items() if name in FIXED and now is not None]
        fixed += ["the base model"] * bool(self.model)
        return f"a run cannot continue after a change of {' or '.join(fixed)}" if fixed else ""

    def event(self, how: str, step: int, number: int, message: str, **more: Any) -> Event:
        """`number` counts the run's changes."""
        about = {"event": CHANGE, "step": step, "number": number, "how": how, "summary": str(self), "message": message}
        return about | {
            "settings": self.settings,
            "data": bool(self.data),
            "new_validation": self.new_validation,
            **more,
        }


def changes_since(run: Run, asked: Asked) -> Changes:
    """A setting that a run's release didn't have is taken to have had its default."""
    record = run.recorded()
    assert record
    recorded, (before, now) = asdict(TrainSettings()) | record["settings"], (record["model"], asked.model)
    settings = {
        name: [recorded[name], value]
        for name, value in asked.settings.items()
        if not FREE_ON_RESUME.fullmatch(name) and recorded[name] != value
    }
    if before["identity"] != now["identity"]:  # Its encoders may differ too, which would hide what the data did.
        model = f"the model {before['name']} (now {now['name']}, with other weights or LoRAs)"
        return Changes(settings, model, "", new_validation=True)
    if before.get("quantization", now["quantization"]) != now["quantization"]:
        settings["quantization"] = [before["quantization"], now["quantization"]]
    same_data = reordered(asked.cache, recorded_order(run, asked.cache)).digest == record["data"]
    moved = any(name in settings for name in _MOVE_VALIDATION) or not (
        same_data or holds_out_the_same(run, asked.cache)
    )
    return Changes(settings, "", "" if same_data else other_data(run, asked.cache), moved)


def _phrase(name: str, before: object, now: object) -> str:
    before, now = ("unset" if value in (None, "") else value for value in (before, now))
    return f"{name} {before} (now {now}{', counting all ranks' if name == 'accumulation' else ''})"
