"""Encoding what a cache lacks. An encoder loads only if it has work, and is dropped afterwards."""

import gc
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from ..data.sound import load_sound
from ..data.types import Dataset, Item
from ..errors import KilnError, is_out_of_memory
from ..paths import ANYWHERE, Roots
from ..progress import Progress, silent
from ..report import Report
from ..settings.cache import CacheSettings
from ..settings.model import smaller_tiles
from ..threads import prefetched
from .encoders import Encoders, Tensors
from .foreign import import_entries
from .index import Cache, index
from .pending import PendingEntry, missing
from .pixels import given_pictures, item_pixels, mask_entry
from .store import KINDS, Store
from .tiles import on_trial, remember_tile

SILENT = {"silent": torch.ones(1)}
"""The sound entry of a clip that has none."""
_DECODED_AHEAD_BYTES = 1 << 28
_LONG_CAPTION = 4000
"""Characters: about a thousand tokens of English."""


def build_cache(
    encoders: Encoders,
    dataset: Dataset,
    folder: Path,
    settings: CacheSettings | None = None,
    *,
    roots: Roots = ANYWHERE,
    progress: Progress = silent,
    share: tuple[int, int] = (0, 1),
) -> Cache:
    """`share` is (rank, ranks): each of several builders makes only its own part of what is missing."""
    settings = settings or CacheSettings()
    encoders.check(settings.kinds)
    for kind in KINDS:
        roots.check(folder / kind)
    report = Report()
    imported: set[str] = set()
    encoded: set[str] = set()
    notes: list[str] = []
    cache = index(encoders, dataset, Store(folder), settings)
    assert cache.tile_file
    with on_trial(file := cache.tile_file):
        while True:  # Until the tile is small enough.
            tiled = encoders if cache.tile == encoders.tile else encoders.with_tile(cache.tile)
            pending = [entry for entry in missing(cache, progress) if int(entry.key[-8:], 16) % share[1] == share[0]]
            if settings.import_foreign:
                keys, notes = import_entries(tiled, cache, pending, roots, progress)
                imported |= keys
            todo = {kind: [e for e in pending if e.kind == kind and e.key not in imported] for kind in KINDS}
            encoded |= {entry.key for entry in pending} - imported
            _encode_texts(tiled, cache, todo["text"], progress, report)
            if (tile := _encode_latents(tiled, cache, todo["latents"], progress, report)) is None:
                break
            remember_tile(file, tile)
            gc.collect()  # The error may still hold the tensors of the try that failed.
            cache = index(encoders, dataset, cache.store, settings)

    _encode_pixels(tiled, cache, todo["start"], progress, report)
    _encode_sounds(encoders, cache, todo["sound"], progress, report)
    for done, entry in enumerate(todo["mask"]):
        progress("Reading masks", done, len(todo["mask"]))
        assert entry.item
        cache.store.write(entry.key, mask_entry(encoders, entry.item, entry.flipped))
    if settings.prune:
        files, size = cache.store.prune(set(cache.needed()), report)
        notes.append(f"Pruned {files} unused files ({size / 1e6:,.1f} MB).")
    if share[1] == 1:
        notes += _silent_clips(cache)
    notes = [*_long_captions(dataset), *cache.notes, *notes, *report.lines()]
    return _counted(replace(cache, notes=tuple(notes)), encoded, imported)


def _long_captions(dataset: Dataset) -> list[str]:
    lengths = {item.path: max(map(len, item.variants)) for item in dataset.items}
    long = sorted((path for path in lengths if lengths[path] > _LONG_CAPTION), key=lengths.__getitem__, reverse=True)
    if not long:
        return []
    others = f", and {len(long) - 1} more have over {_LONG_CAPTION:,}" if len(long) > 1 else ""
    return [
        f"The caption of {long[0]} has {lengths[long[0]]:,} characters{others}: "
        "a step on such a caption takes more time and memory, so shorten it unless that is meant."
    ]


def _encode_texts(
    encoders: Encoders, cache: Cache, pending: list[PendingEntry], progress: Progress, report: Report
) -> None:
    if not pending:
        return
    with encoders.encoder("text", progress, report) as encode:
        for done, entry in enumerate(pending):
            progress("Encoding captions", done, len(pending))
            pictures = entry.pictures(cache)
            try:
                tensors = encode(entry.text, *pictures)
            except KilnError as error:
                if entry.item is None:
                    raise
                raise KilnError(f"The caption of {entry.item.path} cannot be used. {error}") from error
            _store(cache, entry, tensors, "text encoder")


def _encode_latents(
    encoders: Encoders, cache: Cache, pending: list[PendingEntry], progress: Progress, report: Report
) -> int | None:
    """None when they are stored, or else the smaller tile that they need."""
    shapes = {(entry.item.frames, *entry.item.bucket[::-1]) for entry in pending if entry.item}
    if smaller := {encoders.fitting_tile(*shape) for shape in shapes} - {encoders.tile}:
        return min(smaller)
    try:
        _encode_pixels(encoders, cache, pending, progress, report)
    except (MemoryError, RuntimeError) as error:
        tiles = smaller_tiles(encoders.tile, max((max(shape[1:]) for shape in shapes), default=0))
        if not (tiles and is_out_of_memory(error)):
            raise
        report.note("Encoding ran out of memory, and was begun again in smaller tiles.")
        return tiles[0]
    return None


def _encode_pixels(
    encoders: Encoders, cache: Cache, pending: list[PendingEntry], progress: Progress, report: Report
) -> None:
    if not pending:
        return
    kind = pending[0].kind

    def decode(work: tuple[PendingEntry, Item]) -> tuple[PendingEntry, object]:
        entry, item = work
        if kind == "start":
            return entry, given_pictures(item, entry.flipped, cache.settings.start_frames)
        return entry, item_pixels(item, entry.flipped)

    work = [(entry, entry.item) for entry in pending if entry.item]
    sizes = {entry.key: 3 * item.frames * item.bucket[0] * item.bucket[1] for entry, item in work}
    work.sort(key=lambda pair: -sizes[pair[0].key])  # Largest first, so that running out of memory happens at once.
    decoded = prefetched(decode, work, max(1, min(4, _DECODED_AHEAD_BYTES // max(sizes.values()))))
    given = "start frames" if cache.settings.start_frames else "references"
    with closing(decoded), encoders.encoder(kind, progress, report) as encode:
        for done, (entry, pixels) in enumerate(decoded):
            progress(f"Encoding {given if kind == 'start' else kind}", done, len(work))
            _store(cache, entry, encode(pixels), "VAE")


def _encode_sounds(
    encoders: Encoders, cache: Cache, pending: list[PendingEntry], progress: Progress, report: Report
) -> None:
    if not pending:
        return
    media = encoders.media
    with encoders.encoder("sound", progress, report) as encode:
        for done, entry in enumerate(pending):
            progress("Encoding sound", done, len(pending))
            assert entry.item
            samples = load_sound(entry.item, media.fps, media.sound_rate)
            _store(cache, entry, SILENT if samples is None else encode(torch.from_numpy(samples)), "audio VAE")


def _silent_clips(cache: Cache) -> list[str]:
    clips = {entry.sounds[0]: entry.item.path for entry in cache.entries if entry.sounds}
    silent = sorted({path.name for key, path in clips.items() if cache.store.read(key).keys() == SILENT.keys()})
    more = f" and {len(silent) - 3} more" if len(silent) > 3 else ""
    return [f"Without sound, so only the picture is trained: {', '.join(silent[:3])}{more}."] if silent else []


def _store(cache: Cache, entry: PendingEntry, tensors: Tensors, encoder: str) -> None:
    try:
        cache.store.write(entry.key, tensors)
    except FloatingPointError:
        raise KilnError(
            f"The {encoder} gave NaN or infinite values for {entry.item.path if entry.item else 'the empty caption'}, "
            f"so nothing was stored for it: set its precision to fp32, or download the {encoder} again."
        ) from None


def _counted(cache: Cache, encoded: set[str], imported: set[str]) -> Cache:
    counts = {outcome: {"latents": 0, "text": 0} for outcome in ("encoded", "imported", "reused")}
    for entry in cache.entries:
        for kind, keys in (("latents", entry.latents + entry.starts + entry.sounds), ("text", entry.texts)):
            outcome = (
                "encoded" if encoded.intersection(keys) else "imported" if imported.intersection(keys) else "reused"
            )
            counts[outcome][kind] += 1
    return replace(cache, encoded=counts["encoded"], imported=counts["imported"], reused=counts["reused"])
