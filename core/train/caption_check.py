"""Whether a caption fits its picture: the base model's loss with it, over its loss with none, on the same noise.

It runs between steps and changes nothing. The base model is asked, as it has not learnt a wrong caption by heart.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..cache.index import CacheEntry
from .loader import BatchLoader
from .objective import in_range, loss_and_rows
from .previews import Tick
from .run.events import Event
from .run.high_loss import LEVELS, caption_ratios, excesses
from .run.item_losses import key_of
from .trainer import Trainer

_FEWEST_DRAWS = 120
"""A shorter run is only a try, and is not held up."""
_FIRST_ITEMS = 32
_DRAWS_PER_ITEM = 8
_DRAWS_PER_FURTHER_ITEM = 100
"""A check costs about as much as training on three items."""


def check_captions(trainer: Trainer, loader: BatchLoader, events: Sequence[Event], tick: Tick) -> dict[str, float]:
    """The ratios, by key, of the items that are due. All ranks share the work, and the first has the `events`."""
    ranks = trainer.ranks
    entries = {key_of(entry): entry for entry in loader.training if _has_own_caption(entry)}
    keys = ranks.gather(_due(list(entries), events))[0][ranks.rank :: ranks.count]
    with torch.inference_mode(False), torch.no_grad(), trainer.adapter.switched_off():
        found = [_ratio(trainer, loader, entries[key], tick) for key in keys]
        own = dict(zip(keys, torch.stack(found).tolist(), strict=True)) if found else {}
    ratios = sorted(pair for share in ranks.gather(own) for pair in share.items())
    return {key: float(f"{ratio:.4g}") for key, ratio in ratios if 0 < ratio < math.inf}


def _has_own_caption(entry: CacheEntry) -> bool:
    return any(entry.item.variants) and not entry.item.regularisation


def _due(keys: list[str], events: Sequence[Event]) -> list[str]:
    """Each item once, those of the highest loss first, and as many as the run's length so far pays for."""
    draws, checked = sum(len(event.get("losses", ())) for event in events), caption_ratios(events)
    left = [key for key in keys if key not in checked]
    paid = min(draws // _DRAWS_PER_ITEM, _FIRST_ITEMS + draws // _DRAWS_PER_FURTHER_ITEM) - (len(keys) - len(left))
    if draws < _FEWEST_DRAWS or paid <= 0 or not left:
        return []
    means = {key: excess.mean for peers in excesses(events) for key, excess in peers.items()}
    return sorted(left, key=lambda key: -means.get(key, 0))[:paid]


def _ratio(trainer: Trainer, loader: BatchLoader, entry: CacheEntry, tick: Tick) -> Tensor:
    """The geometric mean over the noise levels."""
    levels = torch.tensor([in_range(share, trainer.settings) for share in LEVELS])
    logs = []
    for number, part in enumerate(levels.split(entry.item.batch_size)):
        tick()
        own, none = (
            loss_and_rows(trainer.network, draw.batch, part, draw.generator(), "none", None)[1]
            for draw in loader.with_and_without_caption(entry, len(part), f"{key_of(entry)} {number}")
        )
        logs.append((own / none).log())
    return torch.cat(logs).mean().exp()
