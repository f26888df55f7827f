"""Starting a run from an existing LoRA, LoKr, LoHa or DoRA."""

from collections.abc import Collection
from dataclasses import replace

import torch

from ...errors import KilnError
from ...settings.train import ADAPTERS, TrainSettings
from ...weights.factors import SCALED, TITLES, Factors, rank_of
from ...weights.lora import Lora
from ...weights.lora_modules import own_rows
from ...weights.updates import COLUMNS, Update
from .adapter import Adapter
from .magnitudes import MAGNITUDE


def fitted(settings: TrainSettings, start: Lora, layers: Collection[str]) -> TrainSettings:
    """With the file's rank, unless one is given. Refuses a file of which the run would silently lose a part."""
    if other := next(filter(None, map(_untrainable, start.updates)), None):
        raise KilnError(
            f"{start.path} holds a {other}, which no run can train: apply it to the model and train a new LoRA on top."
        )
    for update in start.updates:
        if update.kind != settings.adapter:
            raise KilnError(f"{start.path} is a {TITLES[update.kind]}: set adapter to {update.kind} to start from it.")
    outside = [update.source.key for update in start.updates if update.role != "dit" or update.layer not in layers]
    if lost := [*outside, *start.unused]:
        raise KilnError(
            f"{start.path} also changes {lost[0]}, which this run does not train: choose its layers and blocks, "
            "or apply it to the model and train a new LoRA on top."
        )
    rank = max((rank_of(_factors(update)) or 0 for update in start.updates), default=0)
    if settings.rank and settings.rank < rank:
        raise KilnError(f"{start.path} has rank {rank}, more than {settings.rank}: leave the rank unset or raise it.")
    return replace(settings, rank=settings.rank or rank or None)


def _untrainable(update: Update) -> str | None:
    if update.magnitude and update.factoring != "lora":
        return f"DoRA over a {TITLES[update.factoring]}"
    if update.magnitude and update.magnitude.axis != COLUMNS:
        return "DoRA with a magnitude for each output"
    return None if update.kind in ADAPTERS else TITLES[update.kind]


def _factors(update: Update) -> Factors:
    """A DoRA's are read for the whole of a fused module. Empty if they add nothing to this layer."""
    return own_rows(update.factors, update.source) if update.magnitude else update.factors


@torch.no_grad()
def load_start(adapter: Adapter, start: Lora) -> None:
    """The adapter then computes what the file does. Ranks beyond the file's keep their fresh values and add nothing."""
    for update in start.updates:
        own, factors = dict(adapter.layers[update.layer]), dict(_factors(update))
        if update.magnitude:
            own.pop(MAGNITUDE).copy_(adapter.lengths[update.layer].from_file(update.magnitude.lengths))
            if not factors:
                continue
        scaled = SCALED[update.factoring]
        rows = factors[scaled] if update.magnitude else update.source.rows(factors[scaled])
        factors[scaled] = rows * (adapter.rank / adapter.alpha)
        if "lokr_w2" in own and "lokr_w2_a" in factors:
            factors["lokr_w2"] = factors.pop("lokr_w2_a") @ factors.pop("lokr_w2_b")
        if own.keys() != factors.keys() or (update.kind == "lokr" and own[scaled].shape != factors[scaled].shape):
            raise KilnError(
                f"{start.path} splits {update.source.key} in another way: set rank and lokr_factor as they were for it."
            )
        if update.kind == "loha":
            own[scaled].zero_()
        for name, factor in factors.items():
            own[name][: factor.shape[0], : factor.shape[1]] = factor
    adapter.refresh()
