"""One LoRA whose change to each layer is the weighted sum of several LoRAs' changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from PIL import Image

from ..errors import KilnError
from ..limits import within
from ..progress import Progress, silent
from ..report import Report
from ..settings.share import MAX_STRENGTH, ShareSettings
from ..weights.lora_checks import BLOCKS, refuse_unknown
from .architectures import Architecture, Place, recognise
from .block_weights import describe_groups, layer_weights
from .card import BASE_MODEL, distinct, merged_metadata, with_card
from .names import KOHYA, LayerName, by_reach
from .picking import name_of
from .rewriting import KOHYA_ENDINGS, PEFT_ENDINGS, Target, Term, Written, write
from .source import Layer, Source


@dataclass(frozen=True)
class Ingredient:
    lora: Path
    strength: float = 1.0
    block_weights: str = ""
    """Multiplied with the strength. They name blocks as this file does."""


def merge_loras(
    ingredients: Sequence[Ingredient],
    out: Path,
    settings: ShareSettings,
    thumbnail: Image.Image | None = None,
    progress: Progress = silent,
    *,
    renumber: bool = False,
) -> Written:
    """Another file at `out` is an error, unless to `renumber`."""
    report = Report()
    weighed = {}
    recipe = []
    for each in ingredients:
        within(f"The strength of {each.lora.name}", each.strength, -MAX_STRENGTH, MAX_STRENGTH)
        source, name = Source(each.lora), name_of(each.lora)
        refuse_unknown(source.file, source.unknown)
        blocks = layer_weights(each.block_weights, [layer.name for layer in source.layers], each.lora)
        weights = {layer: weight for layer in source.layers if (weight := each.strength * blocks[layer.name])}
        for note in source.notes():
            report.note(f"{name} {note}")
        if source.others:
            report.note(f"{name} has {source.describe_others()}, which change no weight and are left out.")
        if not weights:
            report.note(f"{name} has a weight of 0 everywhere, and is left out.")
            continue
        weighed[source] = weights
        recipe.append({"name": name, "strength": each.strength, "block_weights": each.block_weights.strip()})
    if not weighed:
        raise KilnError("There is nothing to merge: give at least one LoRA a strength and block weights other than 0.")

    sources = list(weighed)
    naming = _common_naming(sources)
    terms = [
        Term(source, layer, _place(layer, naming), weight)
        for source in sources
        for layer, weight in weighed[source].items()
    ]
    _require_one_model(sources, naming, report)
    if any(term.place.flat != term.layer.name.flat for term in terms):
        report.note("The LoRAs name their layers in different ways, so the merge has ComfyUI's names.")
    metadata = with_card(merged_metadata(sources, recipe), out.stem, settings, thumbnail)
    return write(_targets(terms), out, settings, metadata, report, progress, renumber=renumber)


def _common_naming(sources: Sequence[Source]) -> Architecture | None:
    """The architecture whose names all are to be given. None if they have the same already, or it is not known."""
    architecture = recognise({flat: size for source in sources for flat, size in source.inputs.items()})
    styles = set()
    for source in sources:
        if layers := [layer for layer in source.layers if not layer.name.text_encoder]:
            renamed = any(_place(layer, architecture).flat != layer.name.flat for layer in layers)
            styles |= {(layer.prefix, renamed) for layer in layers}
    return architecture if len(styles) > 1 else None


def _place(layer: Layer, naming: Architecture | None) -> Place:
    name = layer.name
    return naming.place(name.flat, layer.shape) if naming and not name.text_encoder else Place(name.flat)


def _require_one_model(sources: Sequence[Source], naming: Architecture | None, report: Report) -> None:
    """Of two names for one layer a loader keeps one, so files that seem to share no blocks cannot be trusted to."""

    def stacks(source: Source) -> set[str]:
        names = (replace(layer.name, flat=_place(layer, naming).flat) for layer in source.layers)
        return {name.block.stack for name in names if name.block}

    for one, other in combinations(sources, 2):
        files = one.file.path, other.file.path
        first, second = one.architecture, other.architecture
        if first and second and first.family != second.family:
            raise KilnError(
                f"{files[0]} is for {first.model(one.inputs)}, and {files[1]} for {second.model(other.inputs)}: "
                "choose LoRAs for one model."
            )
        if len(depths := distinct((one, other), BLOCKS)) > 1:
            raise KilnError(
                f"{files[0]} was trained on a model of {depths[0][:9]} blocks, and {files[1]} on one of "
                f"{depths[1][:9]}: choose LoRAs for one model."
            )
        if not (first and second) and stacks(one) and stacks(other) and not stacks(one) & stacks(other):
            groups = [describe_groups([layer.name for layer in source.layers]) for source in (one, other)]
            raise KilnError(
                f"{files[0]} has {groups[0]}, and {files[1]} has {groups[1]}, so they are for two models or name "
                "their layers in ways that cannot be matched: choose LoRAs for one model from one trainer."
            )
    if len({version.lower() for version in distinct(sources, BASE_MODEL)}) > 1:
        models = " and ".join(version[:60] for version in distinct(sources, BASE_MODEL))
        report.note(f"The LoRAs' trainers call their models {models}: check that those are the same.")


def _targets(terms: Sequence[Term]) -> list[Target]:
    by_layer: dict[LayerName, list[Term]] = defaultdict(list)
    for term in terms:
        by_layer[replace(term.layer.name, flat=term.place.flat)].append(term)
    renamed = any(term.place.flat != term.layer.name.flat for term in terms)
    kohya = renamed or any(term.layer.prefix.startswith(KOHYA) for term in terms)
    peft = not kohya and all(
        "lora_A" in term.layer.module.example and "alpha" not in term.layer.module.keys for term in terms
    )
    endings = PEFT_ENDINGS if peft else KOHYA_ENDINGS
    return [Target(_module(name, own, kohya), own, endings, not peft) for name, own in by_layer.items()]


def _module(name: LayerName, terms: Sequence[Term], kohya: bool) -> str:
    """A source's own spelling, unless the file is to have kohya's."""
    own = [term.layer for term in terms if term.layer.name == name]
    # A difference may be to a parameter that is no module's weight, for which the host has no name in kohya's spelling.
    if not own or (kohya and name.block and any(layer.kind != "diff" for layer in own)):
        return KOHYA + name.flat
    best = min(own, key=lambda layer: by_reach(layer.prefix))
    return KOHYA + name.flat if best.prefix.startswith(KOHYA) else best.module.name
