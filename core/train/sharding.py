"""Building a cache with several ranks, whether or not they share a disk."""

import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..cache.builder import build_cache
from ..cache.encoders import Encoders
from ..cache.index import Cache, index
from ..cache.pending import missing
from ..cache.store import Store
from ..data.types import Dataset
from ..files import PARTIAL_SUFFIX, delete, write_bytes
from ..held import HeldError
from ..paths import ANYWHERE, Roots
from ..progress import Progress
from ..settings.cache import CacheSettings
from .ranks import Ranks


def build_together(
    encoders: Encoders,
    dataset: Dataset,
    folder: Path,
    settings: CacheSettings,
    ranks: Ranks,
    progress: Progress,
    roots: Roots = ANYWHERE,
) -> Cache:
    """The ranks that see one folder divide its work, so every machine ends with a whole cache."""
    build = partial(build_cache, encoders, dataset, folder, roots=roots, progress=progress)
    if ranks.count == 1:
        return build(settings)
    absent = {entry.key for entry in missing(index(encoders, dataset, Store(folder), settings), progress)}
    peers = _sharing(folder, ranks)
    place, keeping = peers.index(ranks.rank), replace(settings, prune=False)
    part = build(keeping, share=(place, len(peers)))
    everyones = ranks.gather({"imported": part.imported, "notes": part.notes})
    reports = [everyones[peer] for peer in peers]
    # Makes what a network disk has not shown yet. One rank per folder prunes, now that nobody else writes.
    cache = build(keeping if place else settings)
    ranks.gather()

    new = {
        "latents": sum(not absent.isdisjoint(entry.latents + entry.starts + entry.sounds) for entry in cache.entries),
        "text": sum(not absent.isdisjoint(entry.texts) for entry in cache.entries),
    }
    imported = {kind: min(new[kind], sum(report["imported"][kind] for report in reports)) for kind in new}
    return replace(
        cache,
        encoded={kind: new[kind] - imported[kind] for kind in new},
        imported=imported,
        reused={kind: len(cache.entries) - new[kind] for kind in new},
        notes=tuple(dict.fromkeys([*(note for report in reports for note in report["notes"]), *cache.notes])),
    )


def _sharing(folder: Path, ranks: Ranks) -> list[int]:
    """The ranks whose mark shows up in this rank's folder."""
    mark = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    write_bytes(mark, b"", durable=False)
    try:
        peers = [rank for rank, name in enumerate(ranks.gather(mark.name)) if (folder / name).exists()]
        ranks.gather()
    finally:
        with suppress(HeldError):  # It is empty, and means nothing to a later build.
            delete(mark)
    return peers
