"""A LoRA as others want it: small, named, and saying what it is. Its modules keep their names."""

from itertools import groupby
from pathlib import Path

from PIL import Image

from ..progress import Progress, silent
from ..report import Report, printable
from ..settings.share import ShareSettings
from .architectures import Place
from .card import TITLE, exported_metadata, with_card
from .picking import name_of
from .rewriting import KOHYA_ENDINGS, Target, Term, Written, write
from .source import Source


def export_lora(
    lora: Path,
    out: Path,
    settings: ShareSettings,
    thumbnail: Image.Image | None = None,
    progress: Progress = silent,
    *,
    renumber: bool = False,
) -> Written:
    """Another file at `out` is an error, unless to `renumber`."""
    source = Source(lora)
    report = Report(notes=[f"{name_of(lora)} {note}" for note in source.notes()])
    if source.others:
        report.note(f"{name_of(lora)} has {source.describe_others()}, which are copied unchanged.")
    targets = []
    for name, layers in groupby(source.layers, lambda layer: layer.name):
        terms = [Term(source, layer, Place(name.flat)) for layer in layers]
        first = terms[0].layer
        has_alpha = "alpha" in first.module.keys
        targets.append(Target(first.module.name, terms, KOHYA_ENDINGS, has_alpha, first.module.keys | dict(first.keys)))
    metadata = with_card(exported_metadata(source, settings), out.stem, settings, thumbnail)
    if out.stem == lora.stem and (title := source.text(TITLE)):
        metadata[TITLE] = printable(title)
    others = ((key, source.file.read(key)) for key in source.others)
    return write(targets, out, settings, metadata, report, progress, renumber=renumber, others=others)
