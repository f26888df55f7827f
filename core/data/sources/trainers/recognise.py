"""Telling whose config a document is."""

from pathlib import Path
from typing import Any

from ....errors import KilnError
from ...notes import Notes
from ..scan import Scanner
from ..subsets import Subset
from . import ai_toolkit, diffusion_pipe, onetrainer
from .concepts import concept_subsets
from .table import Table


def other_trainers_subsets(document: Any, source: Path, scanner: Scanner, notes: Notes) -> list[Subset] | None:
    """None if the document is none of theirs."""
    for trainer in (ai_toolkit, diffusion_pipe, onetrainer):
        if trainer.recognises(document):
            top = Table(document if isinstance(document, dict) else {"concepts": document}, source)
            concepts = trainer.concepts(top, notes)
            top.name_unused(notes)
            return concept_subsets(concepts, source, scanner, notes)
    if isinstance(document, list) and any(
        isinstance(row, dict) and "instance_data_dir" in row for row in document[:99]
    ):
        raise KilnError(f"{source} is SimpleTuner's config, which is not read: give its instance_data_dir instead.")
    return None
