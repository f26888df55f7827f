"""When to compute: from the settings, a schedule and what is known of the model to a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ...limits import one_of
from ...report import Report
from ...settings.accel import TABLE_OWN, StepCacheSettings
from . import forecast_plan, magcache
from .calibration import Calibration
from .published import tables

FEW_STEPS = 8


@dataclass(frozen=True)
class SkipPlan:
    computed: list[bool]
    description: str


def unsupported_reason(settings: StepCacheSettings, sigmas: Sequence[float]) -> str | None:
    """Why this run should have no step cache at all."""
    steps = len(sigmas) - 1
    if any(following >= sigma for sigma, following in pairwise(sigmas)):
        return "the schedule's noise levels don't fall at every step"
    if settings.budget is not None and settings.budget >= steps:
        return f"the budget of {settings.budget} covers all {steps} steps"
    if steps < 3 or (steps <= FEW_STEPS and settings.budget is None):
        return (
            f"a run of {steps} steps has little to spare, and a distilled model needs every one; "
            "lower the step count instead, or set a step budget to skip regardless"
        )
    return None


def unread_settings(settings: StepCacheSettings) -> dict[str, str]:
    """What is set to no effect, and why. It is no error, as a saved workflow keeps every widget's value."""
    table = None if settings.table == TABLE_OWN else settings.table
    if settings.method == "magcache":
        return {"recalibrate": "a published table needs no calibration"} if table and settings.recalibrate else {}
    own = {
        "table": table,
        "threshold": settings.threshold,
        "max_skip": settings.max_skip,
        "retention": settings.retention,
    }
    unread = {name: "only the method magcache reads it" for name, value in own.items() if value is not None}
    if settings.method == "adaptive" and settings.recalibrate:
        unread["recalibrate"] = "the method adaptive has no profile"
    return unread


def engages(settings: StepCacheSettings, sigmas: Sequence[float], report: Report) -> bool:
    """The report is told what goes unused."""
    report.not_engaged |= unread_settings(settings)
    if why := unsupported_reason(settings, sigmas):
        report.not_engaged[settings.method] = why
    return not why


def budget_of(settings: StepCacheSettings, steps: int) -> int:
    return settings.budget or forecast_plan.preset_budget(settings.preset, steps)


def from_calibrations(
    settings: StepCacheSettings, sigmas: Sequence[float], known: Sequence[Calibration]
) -> SkipPlan | None:
    """None if no calibration, newest first, serves this method and schedule."""
    for calibration in known:
        if calibration.covers(sigmas):
            if settings.method == "magcache" and calibration.ratios:
                return _magcache(settings, calibration.ratios_at(sigmas), magcache.PRESETS[settings.preset])
            if settings.method == "forecast" and calibration.gram:
                budget = budget_of(settings, len(sigmas) - 1)
                computed = forecast_plan.plan(calibration, sigmas, budget)
                return SkipPlan(computed, f"budget {budget}")
    return None


def from_table(settings: StepCacheSettings, sigmas: Sequence[float]) -> SkipPlan:
    """A whole run of the table's own length takes it entry by entry, as its authors do. Others go by noise level."""
    one_of("The MagCache table", settings.table, [TABLE_OWN, *tables()])
    table = tables()[settings.table]
    ratios = table["ratios"]
    steps = len(table["ratios"][0])
    shift = table["assumed_shift"]
    if len(sigmas) != steps + 1 or sigmas[0] < 0.99 or sigmas[-1] > 0:
        levels = [shift * (steps - step) / (steps + (shift - 1) * (steps - step)) for step in range(steps + 1)]
        ratios = Calibration(levels, ratios).ratios_at(sigmas)
    advised = table.get("recommended") if settings.preset == "balanced" else None
    plan = _magcache(settings, ratios, magcache.Rule(**advised) if advised else magcache.PRESETS[settings.preset])
    return replace(plan, description=f"{plan.description}, published table {settings.table}")


def _magcache(settings: StepCacheSettings, ratios: magcache.Ratios, preset: magcache.Rule) -> SkipPlan:
    rule = magcache.Rule(
        preset.threshold if settings.threshold is None else settings.threshold,
        preset.max_skip if settings.max_skip is None else settings.max_skip,
        preset.retention if settings.retention is None else settings.retention,
    )
    if settings.budget is not None and (
        settings.threshold is None or sum(magcache.plan(ratios, rule)) > settings.budget
    ):
        rule = magcache.rule_for_budget(ratios, rule, settings.budget)
    description = f"threshold {rule.threshold:.3g}, skip limit {rule.max_skip}, retention {rule.retention:.3g}"
    return SkipPlan(magcache.plan(ratios, rule), description)
