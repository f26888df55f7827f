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


def changes_since(run: Run, asked: Asked, step: int | None = None) -> Changes:
    """From the run as it is now, or as it was when it reached `step`."""
    record = run.recorded()
    assert record
    model = record["model"]
    # What a run's release didn't record is taken to have had its default, or to be the same.
    before = asdict(TrainSettings()) | record["settings"]
    before["quantization"] = model.get("quantization", asked.model["quantization"])
    later = [mark for mark in record.get("changes", []) if step is not None and mark["step"] >= step]
    later = [mark for mark in later if mark.get("how") == "continue"]
    for mark in reversed(later):
        before |= {name: values[0] for name, values in mark["settings"].items()}
    now = asked.settings | {"quantization": asked.model["quantization"]}
    settings = {
        name: [before[name], value]
        for name, value in now.items()
        if not FREE_ON_RESUME.fullmatch(name) and before[name] != value
    }
    if model["identity"] != asked.model["identity"]:  # Its encoders may differ too, which would hide what the data did.
        settings.pop("quantization", None)
        other = f"the model {model['name']} (now {asked.model['name']}, with other weights or LoRAs)"
        return Changes(settings, other, "", new_validation=True)

    digest = reordered(asked.cache, recorded_order(run, asked.cache)).digest
    data = "" if digest == record["data"] else other_data(run, asked.cache)
    moved = any(name in settings for name in _MOVE_VALIDATION) or any(mark.get("new_validation") for mark in later)
    moved |= bool(data) and not holds_out_the_same(run, asked.cache)
    if replaced := next((mark for mark in later if mark.get("data")), None):
        data = "" if digest == replaced.get("data_before") else f"the data that it had up to step {replaced['step']}"
    return Changes(settings, "", data, moved)


def _phrase(name: str, before: object, now: object) -> str:
    before, now = ("unset" if value in (None, "") else value for value in (before, now))
    return f"{name} {before} (now {now}{', counting all ranks' if name == 'accumulation' else ''})"
