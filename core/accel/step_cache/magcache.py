"""MagCache, arXiv 2506.09045: reuse the block stack's residual while its calibrated magnitude barely changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

Ratios = Sequence[Sequence[float]]
"""Per guidance branch and step: the residual's size over the previous step's. The first is 1."""


@dataclass(frozen=True)
class Rule:
    threshold: float
    max_skip: int
    retention: float
    """The share of the steps, from the start, that always run."""


PRESETS = {"quality": Rule(0.06, 2, 0.3), "balanced": Rule(0.12, 3, 0.2), "fast": Rule(0.24, 3, 0.2)}


def plan(ratios: Ratios, rule: Rule) -> list[bool]:
    """Which steps to compute. The branches skip together, when all may: the host often runs them as one batch."""
    steps = len(ratios[0])
    retained = max(1, int(rule.retention * steps + 0.5))
    computed: list[bool] = []
    products = [1.0] * len(ratios)
    errors = [0.0] * len(ratios)
    skipped = 0
    for step in range(steps):
        products = [product * branch[step] for product, branch in zip(products, ratios, strict=True)]
        errors = [error + abs(1 - product) for error, product in zip(errors, products, strict=True)]
        skipped += 1
        computed.append(
            step < retained or skipped > rule.max_skip or not rule.threshold or max(errors) > rule.threshold
        )
        if computed[-1]:
            products = [1.0] * len(ratios)
            errors = [0.0] * len(ratios)
            skipped = 0
    return computed


def rule_for_budget(ratios: Ratios, rule: Rule, budget: int) -> Rule:
    """The gentlest rule that computes at most `budget` steps: first the shortest skips, then the lowest threshold."""
    steps = len(ratios[0])
    rule = replace(rule, retention=min(rule.retention, budget // 2 / steps), threshold=float("inf"))
    while sum(plan(ratios, rule)) > budget:
        rule = replace(rule, max_skip=rule.max_skip + 1)
    thresholds = (0.001 * 1.02**power for power in range(700))
    return next((r for t in thresholds if sum(plan(ratios, r := replace(rule, threshold=t))) <= budget), rule)


def token_norms(residual: Tensor) -> Tensor:
    return residual.norm(dim=-1, dtype=residual.new_empty(0).float().dtype)


def magnitude_ratio(norms: Tensor, earlier: Tensor) -> float:
    return (norms / earlier.clamp_min(1e-12)).mean().item()
