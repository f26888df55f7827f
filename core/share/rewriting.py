"""Making one layer of a new file out of the changes that its sources make to it. Export and merge both end here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..data.notes import counted
from ..errors import KilnError
from ..progress import Progress
from ..report import Report, one_line
from ..settings.share import ShareSettings
from ..weights.factors import TITLES, rank_of
from . import algebra
from .architectures import Place
from .card import with_network
from .source import Layer, Source, scaled_slot
from .writer import DTYPES, Spool, file_size, format_name, rounded, spooling

KOHYA_ENDINGS = {"down": "lora_down.weight", "up": "lora_up.weight", "magnitude": "lora_magnitude_vector"}
PEFT_ENDINGS = KOHYA_ENDINGS | {"down": "lora_A.weight", "up": "lora_B.weight"}

_MOST_VALUES = 2_000_000_000
"""That a file may gain over its sources when no rank is given."""


@dataclass(frozen=True)
class Term:
    """One source's part in a layer."""

    source: Source
    layer: Layer
    place: Place
    weight: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        """Of the whole layer."""
        rows, columns = self.layer.shape
        return rows // self.place.span * self.place.parts, columns

    @property
    def is_moved(self) -> bool:
        return self.place.parts > 1 or self.place.swapped


@dataclass(frozen=True)
class Target:
    """A layer of the new file."""

    module: str
    terms: Sequence[Term]
    endings: Mapping[str, str]
    """Of the keys, for the tensors whose own name is not the ending."""
    has_alpha: bool
    keys: Mapping[str, str] = field(default_factory=dict)
    """Whole keys, which go before `endings`."""

    def key(self, slot: str) -> str:
        return self.keys.get(slot) or f"{self.module}.{self.endings.get(slot, slot)}"

    @property
    def is_a_sum(self) -> bool:
        """Whether it needs new factors, even at full rank."""
        return len(self.terms) > 1 or self.terms[0].is_moved

    @property
    def stored_rank(self) -> int:
        """Of a pair that can be kept as it is. It may exceed a small layer's sides."""
        return 0 if self.is_a_sum else len(self.terms[0].layer.skeleton.get("down", ()))

    @property
    def exact_rank(self) -> int:
        return min(*self.terms[0].shape, sum(algebra.exact_rank(term.layer.skeleton) for term in self.terms))


@dataclass
class Written:
    file: Path
    dtype: torch.dtype
    report: Report
    layers: int = 0
    ranks: set[int] = field(default_factory=set)
    norm_kept: float = 1.0
    """Of the whole change's Frobenius norm, before rounding."""
    worst: tuple[float, str] | None = None
    """The layer that keeps the least of its norm, if any was cut."""

    @property
    def rank(self) -> int:
        return max(self.ranks, default=0)

    def text(self, name: str) -> str:
        ranks = f"rank {'up to ' * (len(self.ranks) > 1)}{self.rank}, " if self.ranks else ""
        size = file_size(self.file.stat().st_size)
        lines = [f"{name}: {counted(self.layers, 'layer')}, {ranks}{format_name(self.dtype)}, {size}"]
        if self.worst:
            share, layer = self.worst
            lines.append(f"Keeps {self.norm_kept:.1%} of the norm; the least is {share:.1%}, in {layer}.")
        return "\n".join(map(one_line, self.report.summary(*lines)))

    def as_json(self) -> dict[str, object]:
        figures = {"layers": self.layers, "rank": self.rank, "norm_kept": self.norm_kept}
        stored = {"dtype": format_name(self.dtype), "bytes": self.file.stat().st_size}
        return {"file": str(self.file), **figures, **stored, "notes": self.report.notes}


def write(
    targets: Sequence[Target],
    path: Path,
    settings: ShareSettings,
    metadata: Mapping[str, str],
    report: Report,
    progress: Progress,
    *,
    renumber: bool,
    others: Iterable[tuple[str, Tensor]] = (),
) -> Written:
    """`others` go into the file as they are. `renumber` is as for `Spool.save`."""
    for target in targets:
        _check(target)
    if settings.rank is None:
        _check_size(targets)
    sources = {term.source for target in targets for term in target.terms}
    written = Written(path, _dtype(settings.dtype, sources), report, len(targets))
    with spooling(path) as spool:
        layers = _Layers(spool, written, settings.rank)
        for done, target in enumerate(targets):
            progress("Writing", done, len(targets))
            layers.add(target)
        for key, tensor in others:
            if key not in spool:
                spool.add(key, tensor)
        written.file = spool.save(path, layers.finish(metadata), renumber=renumber)
    if written.file != path:
        report.note(f"{path.name} is another file, and is left as it was.")
    return written


def _dtype(name: str, sources: Iterable[Source]) -> torch.dtype:
    own = {dtype for source in sources for dtype in source.dtypes}
    return DTYPES.get(name) or (own.pop() if len(own) == 1 and own <= set(DTYPES.values()) else torch.float32)


def _check(target: Target) -> None:
    first = target.terms[0]
    for term in target.terms:
        file, key = term.source.file.path, term.layer.module.example
        if term.shape != first.shape or term.layer.shape[0] % term.place.span:
            raise KilnError(
                f"{key} in {file} is for a {'x'.join(map(str, term.shape))} layer, and {first.layer.module.example} in "
                f"{first.source.file.path} for a {'x'.join(map(str, first.shape))} one: choose LoRAs for one model."
            )
        if term.layer.magnitudes and (target.is_a_sum or term.weight != 1):
            raise KilnError(
                f"{key} in {file} is a DoRA, which rescales the model's own weight, so no file can hold it at another "
                "strength or together with another change to that layer: give it layers of its own at strength 1, "
                "or chain the loaders instead."
            )


def _check_size(targets: Iterable[Target]) -> None:
    """A LoKr or LoHa is small, but the exact sum of one with anything may be as large as the model."""
    sums = [target for target in targets if target.is_a_sum]
    terms = [term for target in sums for term in target.terms]
    values = sum(target.exact_rank * sum(target.terms[0].shape) for target in sums)
    before = sum(factor.numel() for term in terms for factor in term.layer.skeleton.values())
    compact = next((term for term in terms if term.layer.kind in ("lokr", "loha")), None)
    if compact and values - before > _MOST_VALUES:
        raise KilnError(
            f"{compact.source.file.path} is a {TITLES[compact.layer.kind]}, and its exact sum with the others takes "
            f"about {values * 2 / 1e9:.0f} GB in 16 bits: give a rank, such as 64, to keep the strongest part."
        )


class _Layers:
    """Writes each, and keeps the figures for the report."""

    def __init__(self, spool: Spool, written: Written, rank: int | None) -> None:
        self._spool = spool
        self._written = written
        self._rank = rank
        self._energy = self._lost = 0.0
        self._alphas: set[float] = set()
        self._too_small: list[str] = []
        self._converted: set[str] = set()
        self._refactored = False
        self._only_pairs = True

    def add(self, target: Target) -> None:
        first = target.terms[0]
        cut = self._rank is not None and max(target.exact_rank, target.stored_rank) > self._rank
        factors, rank, alpha = self._new_factors(target, cut) if cut or target.is_a_sum else self._own_factors(first)
        narrow, too_small = rounded(factors, self._written.dtype)
        if not all(tensor.isfinite().all() for tensor in narrow.values()):
            raise KilnError(
                f"{first.layer.module.example} of {first.source.file.path} is too large for "
                f"{format_name(self._written.dtype)}: choose a wider format, or a lower strength."
            )
        self._too_small += [target.module] * too_small
        # These stay in fp32. Rounding a DoRA's magnitudes would change the model's whole weight, not just the LoRA's.
        tensors = narrow | first.source.read(first.layer.magnitudes)
        if rank:
            self._written.ranks.add(rank)
            self._alphas.add(alpha)
            tensors |= {"alpha": torch.tensor(alpha)} if target.has_alpha else {}
        self._only_pairs &= "down" in tensors and not first.layer.magnitudes
        for slot, tensor in tensors.items():
            self._spool.add(target.key(slot), tensor)

    def _own_factors(self, term: Term) -> tuple[dict[str, Tensor], int | None, float]:
        """With their rank and alpha. What a config said of alpha is multiplied in, as few loaders read configs."""
        source, layer = term.source, term.layer
        rank = rank_of(layer.skeleton)
        kept_scale, moved_scale = (layer.scale, 1.0) if "alpha" in layer.module.keys else (1.0, layer.scale)
        factors = source.read(layer.keys)
        factors[scaled_slot(factors)] *= moved_scale * term.weight
        if self._rank:
            self._energy += algebra.energy(source.change(layer, term.weight))
        return factors, rank, kept_scale * (rank or 0)

    def _new_factors(self, target: Target, cut: bool) -> tuple[dict[str, Tensor], int | None, float]:
        """Alpha is the rank, which is right even in a loader that ignores it."""
        layers = [term.layer for term in target.terms]
        changes = [algebra.placed(term.source.change(term.layer, term.weight), term.place) for term in target.terms]
        change = algebra.total(changes)
        self._refactored = True
        self._energy += (before := algebra.energy(change) if self._rank else 0.0)
        if cut:
            assert self._rank
            change = algebra.truncated(change, self._rank)
            self._lost += (lost := max(0.0, before - algebra.energy(change)))
            kept = (math.sqrt(1 - lost / before) if before else 1.0, target.module)
            self._written.worst = min(self._written.worst or kept, kept)
        if "diff" in change and (whole := next((term for term in target.terms if term.layer.kind == "diff"), None)):
            ((slot, key),) = whole.layer.keys.items()
            return {slot: change["diff"].reshape(-1, *whole.source.file.shape(key)[1:])}, None, 0.0
        self._converted |= {TITLES[layer.kind] for layer in layers if layer.kind != "lora"}
        pair = algebra.as_pair(change["diff"]) if "diff" in change else change
        rank = len(pair["down"])
        if kernel := next((layer.kernel for layer in layers if layer.kernel), None):
            pair = {
                "up": pair["up"].reshape(-1, rank, *[1] * len(kernel)),
                "down": pair["down"].reshape(rank, -1, *kernel),
            }
        return pair, rank, float(rank)

    def finish(self, metadata: Mapping[str, str]) -> Mapping[str, str]:
        written = self._written
        written.norm_kept = math.sqrt(1 - self._lost / self._energy) if self._energy else 1.0
        if self._rank and not written.worst:
            written.report.note(f"No layer has a rank above {self._rank}, so nothing was cut.")
        if self._converted:
            kinds = " and ".join(sorted(self._converted))
            written.report.note(f"Layers of a {kinds} became plain LoRA layers, which may take more room.")
        if self._too_small:
            written.report.note(
                f"{len(self._too_small)} layers, such as {self._too_small[0]}, are too small for fp16 to hold their "
                "digits: choose bf16."
            )
        return with_network(metadata, written.ranks, self._alphas, self._only_pairs) if self._refactored else metadata
