"""Keeping Framekiln's own charts and samples out of a dataset, wherever they were saved."""

from dataclasses import replace
from pathlib import Path

from ..media.probe import Probe
from ..media.types import CHART_MARK
from .items.builder import Contents
from .notes import OURS, Notes
from .sheet import is_sheet
from .sources.outputs import is_named_as_sample
from .sources.subsets import SourceEntry, Subset

_CHART = f"{OURS}: a chart or contact sheet"
_SAMPLE = f"{OURS}: a sample or export; caption it, or give its folder as the source, to train on it"


def without_strays(subsets: list[Subset], contents: Contents, notes: Notes) -> list[Subset]:
    """People also train on samples on purpose. Those have a caption, serve for regularisation, or lie by themselves."""
    reasons = [[_reason(entry, contents) for entry in subset.entries] for subset in subsets]
    nothing_else = all(map(all, reasons))
    cleaned = []
    for subset, own in zip(subsets, reasons, strict=True):
        # A subset has settings if a config or the name of its folder asks for it.
        meant = nothing_else or subset.settings.get("is_reg") or (subset.settings and all(own))
        entries = []
        for entry, reason in zip(subset.entries, own, strict=True):
            if reason == _CHART or (reason and not meant):
                notes.skip(entry.media.path, reason)
            else:
                entries.append(entry)
        cleaned.append(replace(subset, entries=entries))
    return cleaned


def _reason(entry: SourceEntry, contents: Contents) -> str:
    path = entry.media.path
    fields = contents.pictures.get(path) or contents.motion.get(path)
    probe = Probe("", 0, 0) if fields is None or isinstance(fields, str) else Probe(*fields)
    if probe.mark == CHART_MARK or is_sheet(Path(path), (probe.width, probe.height)):
        return _CHART
    return _SAMPLE if not entry.captioned and (probe.mark or is_named_as_sample(path)) else ""
