"""Encoding what a cache lacks. An encoder loads only if it has work, and is dropped afterwards."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from ..data.types import Dataset
from ..errors import KilnError
from ..model.base import Loaded, Tensors
from ..model.memory import with_room_for_text
from ..model.model import Model
from ..paths import ANYWHERE, Roots
from ..progress import Progress, silent
from ..report import Report
from ..settings.cache import CacheSettings
from ..settings.model import VaeOptions
from ..threads import prefetched
from . import encoding
from .foreign import import_entries
from .index import Cache, index
from .pending import PendingEntry, missing
from .store import KINDS, Store

_DECODED_AHEAD_BYTES = 1 << 28


def build_cache(
    model: Model,
    dataset: Dataset,
    folder: Path,
    device: torch.device,
    settings: CacheSettings | None = None,
    *,
    roots: Roots = ANYWHERE,
    progress: Progress = silent,
    share: tuple[int, int] = (0, 1),
) -> Cache:
    """`share` is (rank, ranks): each of several builders makes only its own part of what is missing."""
    settings, family = settings or CacheSettings(), model.family
    family.require_training()
    if settings.start_frames and not family.start_roles:
        raise KilnError(f"{family.title} takes no start image: choose the text task instead of image-to-video.")
    model.check(["vae", *family.text_roles, *(family.start_roles if settings.start_frames else ())])
    for kind in KINDS:
        roots.check(folder / kind)
    cache = index(model, dataset, Store(folder), settings, device)
    jobs = [job for job in missing(cache, progress) if int(job.key[-8:], 16) % share[1] == share[0]]
    imported, notes = import_entries(model, cache, jobs, roots, progress) if settings.import_foreign else (set(), [])
    todo = {kind: [job for job in jobs if job.kind == kind and job.key not in imported] for kind in KINDS}

    report = Report()
    _encode_texts(model, cache, todo["text"], device, progress, report)
    _encode_pixels(model, cache, todo["latents"], ["vae"], encoding.latent_entry, device, progress, report)
    _encode_pixels(model, cache, todo["start"], family.start_roles, encoding.start_entry, device, progress, report)
    for done, job in enumerate(todo["mask"]):
        progress("Reading masks", done, len(todo["mask"]))
        assert job.item
        cache.store.write(job.key, encoding.mask_entry(model, job.item, job.flipped))
    if settings.prune:
        files, size = cache.store.prune(set(cache.needed()))
        notes.append(f"Pruned {files} unused files ({size / 1e6:,.1f} MB).")
    return _counted(replace(cache, notes=(*notes, *report.lines())), {job.key for job in jobs} - imported, imported)


def _encode_texts(
    model: Model, cache: Cache, jobs: list[PendingEntry], device: torch.device, progress: Progress, report: Report
) -> None:
    if jobs:
        model = with_room_for_text(model, device)
        with model.use(model.family.text_roles, device, progress, keep=False, report=report) as loaded:
            for done, job in enumerate(jobs):
                progress("Encoding captions", done, len(jobs))
                _store(cache, job, encoding.text_entry(model, loaded, job.text), "text encoder")


def _encode_pixels(
    model: Model,
    cache: Cache,
    jobs: list[PendingEntry],
    roles: Sequence[str],
    entry: Callable[[Model, Loaded, torch.Tensor, VaeOptions], Tensors],
    device: torch.device,
    progress: Progress,
    report: Report,
) -> None:
    if not jobs:
        return
    options = cache.settings.vae
    # Largest first, so that running out of memory happens at once.
    work = [(job, replace(job.item, frames=1) if job.kind == "start" else job.item) for job in jobs if job.item]
    sizes = {job.key: 3 * item.frames * item.bucket[0] * item.bucket[1] for job, item in work}
    work.sort(key=lambda pair: -sizes[pair[0].key])
    ahead = max(1, min(4, _DECODED_AHEAD_BYTES // max(sizes.values())))
    decoded = prefetched(lambda pair: (pair[0], encoding.item_pixels(pair[1], pair[0].flipped)), work, ahead)
    with (
        closing(decoded),
        model.use(roles, device, progress, precision=options.precision, keep=False, report=report) as loaded,
    ):
        for done, (job, pixels) in enumerate(decoded):
            progress("Encoding start frames" if job.kind == "start" else "Encoding latents", done, len(work))
            _store(cache, job, entry(model, loaded, pixels, options), "VAE")


def _store(cache: Cache, job: PendingEntry, tensors: Tensors, encoder: str) -> None:
    try:
        cache.store.write(job.key, tensors)
    except FloatingPointError:
        raise KilnError(
            f"The {encoder} gave NaN or infinite values for {job.item.path if job.item else 'the empty caption'}, "
            f"so nothing was stored for it: set its precision to fp32, or download the {encoder} again."
        ) from None


def _counted(cache: Cache, encoded: set[str], imported: set[str]) -> Cache:
    counts = {outcome: {"latents": 0, "text": 0} for outcome in ("encoded", "imported", "reused")}
    for entry in cache.entries:
        for kind, keys in (("latents", entry.latents + entry.starts), ("text", entry.texts)):
            outcome = (
                "encoded" if encoded.intersection(keys) else "imported" if imported.intersection(keys) else "reused"
            )
            counts[outcome][kind] += 1
    return replace(cache, encoded=counts["encoded"], imported=counts["imported"], reused=counts["reused"])
