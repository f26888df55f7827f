"""Knowing Framekiln's own outputs by their names and by the files around them."""

import re
from pathlib import Path

from ...media.types import MEDIA_SUFFIXES, suffix_of
from ..notes import OURS, Notes
from .scan import Listing

EXPORT_MARKER = ".framekiln-export"
"""A file of this name keeps a nested folder out of the dataset."""

_RUN_RECORDS = (
    *("settings.json", "dataset.json", "best.json", "events.jsonl", "resume.state"),
    *("command.json", "checkpoints", "tensorboard"),
)
_PREVIEW = re.compile(r"step-[0-9]{6,}-[0-9]+\.\w+")
_SAMPLE = re.compile(
    rf".*/(previews/{_PREVIEW.pattern}|((seed|world)--?[0-9]+|comparison)-[0-9]{{3,}}(\.mp4|\.png|/[0-9]{{5,}}\.png))",
    re.DOTALL,
)


def own_names(listing: Listing, parent: Listing | None, notes: Notes) -> set[str]:
    """The files and folders here that a run, a cache or a demo wrote. What a user put beside them is not among them."""
    shown: dict[str, str] = {}
    records: set[str] = set()
    if _is_run(listing):
        shown["loss.png"] = "a run's loss plot"
        records.update(_RUN_RECORDS)
    if parent and _is_run(parent) and listing.folder.name == "previews":
        shown |= dict.fromkeys(filter(_PREVIEW.fullmatch, listing.media), "a run's preview")
    if "latents" in listing.folders or "probes" in listing.folders:
        shown["check.png"] = "the check of a cache"
    lessons = [name.removesuffix("-dataset") for name in listing.folders if name.endswith("-dataset")]
    demos = [f"{name}-dataset" for name in lessons if f"{name}-lora.safetensors" in listing.files]
    if "demo.png" in listing.files and (demos or "report.json" in listing.files):
        shown["demo.png"] = "the demo's picture"
        shown |= dict.fromkeys(demos, "the demo's dataset; give it as the source to train on it")
        records.add("report.json")
    for name, what in shown.items():
        if name in listing.folders or (name in listing.files and suffix_of(name) in MEDIA_SUFFIXES):
            notes.skip(listing.folder / name, f"{OURS}: {what}")
    return records | shown.keys()


def is_named_as_sample(path: str) -> bool:
    """For clips and for older pictures, which carry no mark."""
    return bool(_SAMPLE.fullmatch(Path(path).as_posix()))


def _is_run(listing: Listing) -> bool:
    """Any one file may have been lost. Other programs also write a settings.json."""
    files = listing.files.keys()
    return "events.jsonl" in files or "resume.state" in files or files >= {"settings.json", "lora.safetensors"}
