"""Proving a cache before hours are spent on it: latents, text, and one real batch."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor

from ..data.batches import plan_batches
from ..data.pixels import reference_items
from ..errors import KilnError
from ..files import scratch_folder
from ..media.charts import labelled_rows, to_image
from ..progress import Progress, silent
from ..report import Report
from .batch import BatchReader
from .encoders import Encoders, Tensors
from .index import Cache, CacheEntry
from .pending import PendingEntry
from .pixels import given_pictures, item_pixels
from .store import Store

STAGES = ("latents", "text", "batch")
SAMPLES = 8
"""Every entry is read and checked. So many, spread over the dataset, are also encoded again and compared."""
MAX_DRIFT = 0.1
"""Relative error that another device, precision or trainer's resizing may cause. Another picture causes about 1."""

T = TypeVar("T")


@dataclass
class CheckResult:
    problems: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    skipped: bool = False

    @property
    def status(self) -> str:
        return "skipped" if self.skipped else "fail" if self.problems else "pass"


@dataclass(frozen=True)
class Verdict:
    stages: dict[str, CheckResult]
    sheet: Image.Image
    """Decoded latents under their sources, each of which follows its references."""

    @property
    def passed(self) -> bool:
        return not any(stage.problems for stage in self.stages.values())

    def describe(self) -> str:
        lines = []
        for name, stage in self.stages.items():
            more = [f"and {len(stage.problems) - 20} more"] if len(stage.problems) > 20 else []
            lines += [f"{name}: {stage.status}", *(f"  {line}" for line in [*stage.problems[:20], *more, *stage.facts])]
        return "\n".join(lines)


def check_cache(
    encoders: Encoders, cache: Cache, stages: Collection[str] = STAGES, progress: Progress = silent
) -> Verdict:
    """Changes no entry."""
    if cache.tile and cache.tile != encoders.tile:
        encoders = encoders.with_tile(cache.tile)
    checker = _Checker(encoders, cache, progress)
    checks: dict[str, Callable[[CheckResult], None]] = {
        "latents": checker.latents,
        "text": checker.text,
        "batch": checker.batch,
    }
    results = {name: CheckResult(skipped=name not in stages) for name in STAGES}
    for name, stage in results.items():
        if not stage.skipped:
            checks[name](stage)
    paired = any(entry.item.references for entry in cache.entries)
    rows = [
        ("Source, after its references" if paired else "Source", checker.sources),
        ("Decoded from the cache", checker.decoded),
    ]
    return Verdict(results, labelled_rows(rows, 192) if checker.sources else Image.new("RGB", (64, 64), "white"))


class _Checker:
    def __init__(self, encoders: Encoders, cache: Cache, progress: Progress) -> None:
        self.encoders = encoders
        self.cache = cache
        self.progress = progress
        self.sources: list[Image.Image] = []
        self.decoded: list[Image.Image] = []

    def latents(self, stage: CheckResult) -> None:
        sound = []
        for done, entry in enumerate(self.cache.entries):
            self.progress("Checking latents", done, len(self.cache.entries))
            keys = (*entry.latents, *entry.starts, *entry.masks, *entry.sounds)
            if all(self._read(stage, key, entry.item.path.name) for key in keys):
                sound.append(entry)
        if not sound:
            return
        comparable = []
        with self.encoders.encoder("latents", self.progress, Report()) as encode:
            for entry in _spread(sound):
                name = entry.item.path.name
                pixels = item_pixels(entry.item, False)
                if pixels.min() == pixels.max():
                    stage.facts.append(f"{name} is one flat shade.")
                if self._compare(stage, name, self.cache.store.read(entry.latents[0]), encode(pixels)):
                    comparable.append(entry)
        self._references(stage, [entry for entry in sound if entry.item.references and entry.starts])
        scores = []
        with self.encoders.decoder(self.progress, report := Report()) as decode:
            for done, entry in enumerate(comparable):
                self.progress("Decoding latents", done, len(comparable))
                decoded = decode(self.cache.store.read(entry.latents[0])["latent"])
                source = item_pixels(entry.item, False)[: len(decoded)] / 255
                scores.append(-10 * (decoded[: len(source)] - source).square().mean().clamp_min(1e-10).log10().item())
                for reference in reference_items(entry.item):
                    self.sources.append(shown := to_image(item_pixels(reference, False)[0] / 255))
                    self.decoded.append(Image.new("RGB", shown.size, "white"))
                self.sources.append(to_image(source[len(source) // 2]))
                self.decoded.append(to_image(decoded[len(source) // 2].nan_to_num()))
        stage.facts += report.notes
        if scores:
            stage.facts.append(
                f"{len(scores)} decoded, at {min(scores):.1f} to {max(scores):.1f} dB PSNR to their sources."
            )

    def _references(self, stage: CheckResult, pairs: Sequence[CacheEntry]) -> None:
        """Those that the text encoder sees are in the text entries, and are compared there."""
        if not pairs:
            return
        with self.encoders.encoder("start", self.progress, Report()) as encode:
            for entry in _spread(pairs):
                fresh = encode(given_pictures(entry.item, False, self.cache.settings.start_frames))
                self._compare(stage, entry.item.path.name, self.cache.store.read(entry.starts[0]), fresh)
        stage.facts.append(f"The references of {min(SAMPLES, len(pairs))} were encoded again and compared.")

    def text(self, stage: CheckResult) -> None:
        texts = {self.cache.empty_text: PendingEntry(self.cache.empty_text, None)}
        for entry in self.cache.entries:
            for key, text, flipped in entry.prompts():
                texts.setdefault(key, PendingEntry(key, entry.item, flipped, text, bool(entry.empty_texts)))
        sound = []
        lengths = []
        for done, wanted in enumerate(texts.values()):
            self.progress("Checking text", done, len(texts))
            name = wanted.item.path.name if wanted.item else "the empty caption, which dropout uses"
            if tensors := self._read(stage, wanted.key, name):
                try:
                    lengths.append(self.encoders.token_count(tensors))
                    sound.append((wanted, name))
                except ValueError as problem:
                    stage.problems.append(f"{name}: {problem}.")
        if not sound:
            return
        with self.encoders.encoder("text", self.progress, Report()) as encode:
            for wanted, name in _spread(sound):
                fresh = encode(wanted.text, *wanted.pictures(self.cache))
                self._compare(stage, name, self.cache.store.read(wanted.key), fresh)
        stage.facts.append(f"{len(sound)} captions of {min(lengths)} to {max(lengths)} tokens, the empty one included.")

    def batch(self, stage: CheckResult) -> None:
        entries = self.cache.entries
        chosen = [entries[index] for index in max(plan_batches([entry.item for entry in entries], 0, 0), key=len)]
        item = chosen[0].item
        try:
            batch = BatchReader(self.cache).read(chosen, random.Random(0))
        except (KilnError, RuntimeError, KeyError) as error:
            stage.problems.append(f"The batch with {item.path.name} could not be built: {error}")
            return
        shape = (len(chosen), *self.encoders.latent_shape(item.frames, *item.bucket[::-1]))
        if batch.latents.shape != shape:
            stage.problems.append(f"{item.path.name}: latents are {list(batch.latents.shape)}, not {list(shape)}.")
        for path, condition, weights in zip(batch.paths, batch.conditions, batch.weights, strict=True):
            for name, width in self.encoders.condition_widths().items():
                if name in condition and condition[name].shape[1:] != (width,):
                    stage.problems.append(
                        f"{path.name}: its {name} are {list(condition[name].shape)}, not {width} wide."
                    )
            if not weights.any():
                stage.problems.append(
                    f"{path.name}: its mask or loss weight is zero everywhere, so it teaches nothing."
                )
        stage.facts.append(
            f"Latents {list(batch.latents.shape)} with {', '.join(batch.conditions[0])}, from the cache alone."
        )

    def _read(self, stage: CheckResult, key: str, name: str) -> Tensors | None:
        try:
            tensors = self.cache.store.read(key)
        except KilnError:
            stage.problems.append(
                f"{name}: its {key.partition('/')[0]} entry is missing or damaged; build the cache again."
            )
            return None
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            stage.problems.append(f"{name}: {self.cache.store.path(key)} holds NaN or infinite values; delete it.")
            return None
        return tensors

    def _compare(self, stage: CheckResult, name: str, stored: Tensors, fresh: Tensors) -> bool:
        """Against a new encoding, which also makes the trip to disk and back. False if the shapes differ."""
        with scratch_folder(self.cache.store.folder) as scratch:
            store = Store(scratch)
            try:
                store.write("trip", fresh)
            except FloatingPointError:
                stage.problems.append(f"{name}: the encoder gives NaN or infinite values; set its precision to fp32.")
                return False
            returned = store.read("trip")
        if not all(returned[key].dtype == value.dtype and returned[key].equal(value) for key, value in fresh.items()):
            stage.problems.append(f"{name}: its values changed on the way to disk and back; check the drive.")
        for key, value in stored.items():
            if key not in fresh or fresh[key].shape != value.shape:
                stage.problems.append(
                    f"{name}: its cached {key} has the wrong shape; delete the cache and build it again."
                )
                return False
            if (drift := _drift(value, fresh[key])) > MAX_DRIFT:
                stage.problems.append(
                    f"{name}: its cached {key} differs from a new encoding by {drift:.0%}; delete the cache and "
                    "build it again without importing."
                )
        return True


def _drift(stored: Tensor, fresh: Tensor) -> float:
    if not fresh.is_floating_point():
        return float(not torch.equal(stored.long(), fresh.long()))
    return ((stored.float() - fresh.float()).norm() / fresh.float().norm().clamp_min(1e-12)).item()


def _spread(things: Sequence[T]) -> list[T]:
    count = min(SAMPLES, len(things))
    return [things[place * len(things) // count] for place in range(count)]
