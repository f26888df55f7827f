"""What the user asks of the accelerators. Light to import: the nodes read it at start-up."""

from dataclasses import dataclass

from ..limits import one_of, within

METHODS = ("forecast", "magcache")
PRESETS = ("quality", "balanced", "fast")
TABLE_OWN = "calibrated"


@dataclass(frozen=True)
class StepCacheSettings:
    method: str = "forecast"
    preset: str = "balanced"
    budget: int | None = None
    """The most steps that may be computed. Overrides the preset."""
    threshold: float | None = None
    max_skip: int | None = None
    retention: float | None = None
    """These three are MagCache's own settings. Each overrides the preset's."""
    table: str = TABLE_OWN
    """The name of a published table for MagCache to use in place of a profile."""
    recalibrate: bool = False

    def __post_init__(self) -> None:
        one_of("The step cache's method", self.method, METHODS)
        one_of("The step cache's preset", self.preset, PRESETS)
        within("The step budget", self.budget, 1, 10_000)
        within("MagCache's threshold", self.threshold, 0, 100)
        within("MagCache's skip limit", self.max_skip, 0, 10_000)
        within("MagCache's retention", self.retention, 0, 1)
