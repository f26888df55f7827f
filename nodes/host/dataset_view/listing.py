"""What the page shows of a dataset: its files at once, and their findings when a background check has ended."""

import hashlib
import os
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from natsort import natsorted

from ....core.curate.inventory import Entry, inventory
from ....core.curate.review import Findings, Review, review
from ....core.data.limits import MAX_REFERENCES
from ....core.data.load import Sources, find_sources
from ....core.data.notes import base_folder, short_name
from ....core.data.sources.scan import File
from ....core.errors import KilnError
from ....core.media.types import CLIP_SUFFIXES, suffix_of
from ....core.settings.dataset import DatasetOptions, MediaSpec
from .. import folders
from . import models
from .addresses import Addresses

_REMEMBERED = 3
_UNWATCHED_SECONDS = 15
_LONG_POLL_SECONDS = 0.5

_checker = ThreadPoolExecutor(1, "framekiln-review")
_lock = threading.Lock()


@dataclass
class _Check:
    """It stops once no page asks for it. What it has read is remembered, so the next one goes on from there."""

    watched: float
    result: "Future[Review] | None" = None
    state: tuple[str, int, int] = ("Waiting", 0, 1)

    def progress(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() > self.watched + _UNWATCHED_SECONDS:
            raise CancelledError
        self.state = stage, done, total


_checks: dict[str, _Check] = {}
"""By a hash of the options, the model's sizes and every file's stamp. The newest is last."""


def dataset_names() -> list[str]:
    """Of the folders that a node finds by name alone."""
    roots, found = folders.data_roots(), []
    for home in folders.listed_folders():
        names = os.listdir(home) if home.is_dir() else []
        found += [name for name in names if name[0] != "." and roots.allows(home / name) and (home / name).is_dir()]
    return list(dict.fromkeys(natsorted(found, str.casefold)))


def items(options: DatasetOptions) -> dict[str, Any]:
    spec, known = models.spec_for(options.source)
    sources, spec = _sources(options, spec, known)
    entries = inventory(sources, folders.probes(options.source))
    key = hashlib.sha256(ascii((options, spec, sources.scanner.seen, sources.notes.named())).encode()).hexdigest()
    found = _finished(_check_of(key, sources, spec))
    page = _Rows(sources)
    return {
        "items": [page.row(entry, found.files.get(entry.source.media.path) if found else None) for entry in entries],
        "remarks": found.remarks if found else [],
        "check": None if found else key,
        "editable": folders.editable_roots().allows(sources.source),
        "takes_files": sources.source.is_dir(),
        "resolution": options.resolutions.strip() or str(options.resolution or spec.resolution),
        "model_known": known,
    }


def progress_of(key: str) -> dict[str, Any]:
    """Waits a moment for the check to end."""
    check = _checks.get(key)
    if not (check and check.result):
        return {"ended": True}
    check.watched = time.monotonic()
    ended = not wait([check.result], _LONG_POLL_SECONDS).not_done
    if ended and isinstance(error := check.result.exception(), Exception) and not isinstance(error, CancelledError):
        _checks.pop(key, None)
        raise error
    stage, done, total = check.state
    return {"ended": ended, "stage": stage, "done": done, "total": total}


def _sources(options: DatasetOptions, spec: MediaSpec, known: bool) -> tuple[Sources, MediaSpec]:
    """An unknown model is taken to want references, if they can be paired."""
    roots = folders.data_roots()
    if not known:
        try:
            return find_sources(options, paired := replace(spec, references=MAX_REFERENCES), roots), paired
        except KilnError:
            pass
    return find_sources(options, spec, roots), spec


def _check_of(key: str, sources: Sources, spec: MediaSpec) -> _Check:
    with _lock:
        check = _checks.pop(key, None)
        if not check or (check.result and check.result.done() and check.result.exception()):
            check = _Check(time.monotonic())
            check.result = _checker.submit(review, sources, spec, folders.probes(sources.source), check.progress)
        _checks[key] = check
        for outdated in list(_checks)[:-_REMEMBERED]:
            _checks.pop(outdated).watched = -_UNWATCHED_SECONDS
    return check


def _finished(check: _Check) -> Review | None:
    result = check.result
    return result.result() if result and result.done() and not result.exception() else None


class _Rows:
    def __init__(self, sources: Sources) -> None:
        self._addresses = Addresses()
        self._base = base_folder(sources.source)

    def row(self, entry: Entry, findings: Findings | None) -> dict[str, Any]:
        """What is false or empty is left out, as there may be 100,000 of these."""
        source, caption = entry.source, entry.caption
        guides = [("reference", file) for file in source.references] + [("mask", source.mask)]
        row = {
            **self._file(source.media),
            "shown_by": source.frames and self._file(source.frames[0]),
            "clip": suffix_of(source.media.path) in CLIP_SUFFIXES,
            "left_out": source.media.left_out,
            "caption_file": caption.file and self._addresses.of(caption.file),
            "in_file": caption.in_file,
            "locked": caption.problem,
            "guides": [{"role": role, **self._file(file)} for role, file in guides if file and not file.problem],
            **(vars(findings) if findings else {}),
        }
        twins = {"twins": findings.twins} if findings and findings.twins is not None else {}
        return {name: value for name, value in row.items() if value} | twins | {"caption": caption.text}

    def _file(self, file: File) -> dict[str, Any]:
        size_and_time = file.stamp.rsplit(":", 2)[0]  # They last through leaving out, so the thumbnail does too.
        return {"file": self._addresses.of(file.path), "name": short_name(file.path, self._base), "v": size_and_time}
