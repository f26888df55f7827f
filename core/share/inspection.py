"""What a LoRA is for, how much of its rank it uses, where its weight sits, and what it says about itself."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..data.notes import counted
from ..progress import Progress, silent
from ..report import one_line
from ..weights.factors import TITLES, rank_of
from . import card
from .algebra import energies
from .block_weights import group_of
from .names import LayerName
from .picking import name_of
from .source import Source
from .writer import file_size, format_name

USED_SHARE = 0.99
"""Of the norm, that the rank really used keeps."""

_CARD = {
    "Trigger word": card.TRIGGER,
    "Title": card.TITLE,
    "Author": "modelspec.author",
    "Licence": "modelspec.license",
    "Description": "modelspec.description",
    "Merged from": "modelspec.merged_from",
    "Trained on": "ss_sd_model_name",
    "Steps": "ss_steps",
}
_LONGEST_VALUE = 200
_MOST_ROWS = 200
_TAGS = 10
_BAR = 20


@dataclass(frozen=True)
class Inspection:
    file: str
    bytes: int
    model: str
    """As its layers' names and sizes tell. Empty if they do not."""
    stated_model: str
    """As its metadata says."""
    kinds: list[str]
    dtypes: list[str]
    layers: int
    rank: int
    """The highest that is stored. 0 if no layer has one."""
    lowest_rank: int
    scales: list[float]
    """The least and the greatest alpha / rank."""
    norm: float
    """Frobenius', of the change to all layers at strength 1. A DoRA's magnitudes do not count."""
    used_rank: int
    norm_kept_at: dict[int, float]
    """By the rank that an export is given."""
    blocks: dict[str, float]
    """Shares of the squared norm."""
    layer_kinds: dict[str, float]
    tags: list[str]
    """The most frequent in its captions."""
    metadata: dict[str, str]
    notes: list[str]

    def as_json(self) -> dict[str, object]:
        return asdict(self)

    def text(self) -> str:
        return "\n".join(one_line(line) for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield from self.notes
        kinds, dtypes = " and ".join(self.kinds), " and ".join(self.dtypes)
        yield f"{Path(self.file).name}: {kinds}, {counted(self.layers, 'layer')}, {dtypes}, {file_size(self.bytes)}"
        stated = f"{_short(self.stated_model)}, says its metadata" if self.stated_model else ""
        evident = f"{self.model}, by its layers" if self.model else ""
        yield f"Model: {'; '.join(filter(None, (stated, evident))) or 'neither its layers nor its metadata tell'}"
        if self.rank:
            yield f"Rank: {_span(self.lowest_rank, self.rank)}, with alpha / rank of {_span(*self.scales)}"
        if self.norm:
            yield f"Rank really used: {self.used_rank}, enough for {USED_SHARE:.0%} of the norm of {self.norm:.3g}"
        if self.norm_kept_at:
            yield "Norm kept at rank " + ", ".join(f"{rank}: {kept:.1%}" for rank, kept in self.norm_kept_at.items())
        yield from (f"{label}: {_short(self.metadata[key])}" for label, key in _CARD.items() if self.metadata.get(key))
        if self.tags:
            yield f"Most frequent tags: {_short(', '.join(self.tags))}"
        yield from _table("Weight by block", _shares(self.blocks))
        yield from _table("Weight by kind of layer", _shares(self.layer_kinds))
        yield from _table("Metadata", [f"{_short(key)}: {_short(value)}" for key, value in self.metadata.items()])


def inspect_lora(lora: Path, progress: Progress = silent) -> Inspection:
    source = Source(lora)
    by_component = torch.zeros(0, dtype=torch.float64)
    blocks: dict[str, float] = defaultdict(float)
    layer_kinds: dict[str, float] = defaultdict(float)
    for done, layer in enumerate(source.layers):
        progress("Measuring", done, len(source.layers))
        own = energies(source.change(layer))
        by_component = torch.nn.utils.rnn.pad_sequence([by_component, own]).sum(1)
        blocks[_block(layer.name)] += own.sum().item()
        layer_kinds["text" if layer.name.text_encoder else layer.name.kind] += own.sum().item()
    total = by_component.sum().item()
    kept = (by_component.cumsum(0) / total).sqrt() if total else torch.ones(0)
    ranked = [(rank, layer.scale) for layer in source.layers if (rank := rank_of(layer.skeleton))]
    ranks, scales = zip(*ranked or [(0, 1.0)], strict=True)
    file = source.file
    return Inspection(
        file=str(lora),
        bytes=sum(path.stat().st_size for path in {part.path for parts in file.tensors.values() for part in parts}),
        model=source.architecture.model(source.inputs) if source.architecture else "",
        stated_model=source.text(card.ARCHITECTURE).removesuffix("/lora") or source.text(card.BASE_MODEL),
        kinds=sorted({TITLES["dora" if layer.magnitudes else layer.kind] for layer in source.layers}),
        dtypes=sorted(map(format_name, source.dtypes)),
        layers=len({layer.name for layer in source.layers}),
        rank=max(ranks),
        lowest_rank=min(ranks),
        scales=[min(scales), max(scales)],
        norm=math.sqrt(total),
        used_rank=int((kept < USED_SHARE).sum()) + 1 if total else 0,
        norm_kept_at=_at_powers_of_two(kept),
        blocks={name: energy / total for name, energy in blocks.items() if total},
        layer_kinds={name: energy / total for name, energy in Counter(layer_kinds).most_common() if total},
        tags=_tags(source.text("ss_tag_frequency")),
        metadata={key: str(value) for key, value in sorted(file.metadata.items())},
        notes=[f"{name_of(lora)} {note}" for note in _notes(source, total)],
    )


def _notes(source: Source, energy: float) -> Iterator[str]:
    yield from source.notes()
    if source.others:
        yield f"has {source.describe_others()}, which are not measured."
    if any(layer.magnitudes for layer in source.layers):
        yield "is a DoRA, and what its magnitudes change depends on the model, so only its factors are measured."
    elif not energy:
        yield "changes nothing: all its layers are zero."


def _block(name: LayerName) -> str:
    """As block weights name it."""
    return f"{name.block.stack} {name.block.number}" if name.block else group_of(name)


def _at_powers_of_two(kept: Tensor) -> dict[int, float]:
    """Of the ranks that lose anything."""
    ranks = (2**power for power in range(9))
    return {rank: kept[rank - 1].item() for rank in ranks if rank < len(kept) and kept[rank - 1] < 0.9995}


def _tags(frequencies: str) -> list[str]:
    """From kohya's counts by folder. If they are in another form, the metadata still shows them."""
    try:
        counts = sum(map(Counter, json.loads(frequencies).values()), Counter[str]())
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []
    return [str(tag).strip() for tag, _ in counts.most_common(_TAGS)]


def _shares(shares: Mapping[str, float]) -> list[str]:
    top = max(shares.values(), default=1)
    width = max(map(len, map(_short, shares)), default=0)
    return [f"{share:6.1%} {_short(name):{width}} {'#' * round(_BAR * share / top)}" for name, share in shares.items()]


def _table(title: str, rows: list[str]) -> Iterator[str]:
    if rows:
        yield from ("", f"{title}:")
        yield from (f"  {row}" for row in rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        yield f"  and {len(rows) - _MOST_ROWS} more"


def _span(low: float, high: float) -> str:
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:60]}... ({len(text):,} characters)"
