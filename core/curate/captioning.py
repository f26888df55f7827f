"""Captioning a folder: which files get a caption, writing each, and the report."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from ..data.items.builder import Contents
from ..data.items.probe_cache import ProbeCache
from ..data.limits import MAX_REFERENCES
from ..data.load import Sources, find_sources
from ..data.notes import Notes, base_folder, count_reasons, counted, short_name
from ..data.strays import without_strays
from ..errors import KilnError
from ..files import require_writable
from ..media.limits import Unusable
from ..media.probe import Probe, Prober
from ..paths import Roots
from ..progress import Progress, silent
from ..report import with_details
from ..settings.caption import REPLACE, CaptionSettings
from ..settings.dataset import DatasetOptions, MediaSpec
from .answers import Answer, NoCaption, cleaned, with_trigger
from .caption_frames import shown_frames
from .caption_history import History, job_name
from .editing import CaptionEditor, ChangedOnDisk
from .instructions import instruction_for
from .inventory import Entry, inventory
from .keeping import PREVIOUS

STAGE = "Writing captions"

_EVERYTHING = MediaSpec(1024, video=True, references=MAX_REFERENCES)
_NAMES_SHOWN = 20
_EXAMPLES = 3

_REPLACED = f"Replaced, with the old text in {PREVIOUS}"
_KEPT = "Kept as they were"
_SETTLED = "Replaced earlier with these settings, or edited since (a new seed replaces them again)"
_LEFT_OUT = "Left out of the dataset"
_OURS = "Framekiln's own samples and charts"
_CUT = "Cut off by max_tokens, and ended at the last whole sentence"
_EDIT = "it has a reference, so its caption is an instruction; write that yourself"
_EDITED = "its caption was edited meanwhile, and the edit stays"


class Captioner(Protocol):
    name: str
    """Tells it from other encoders, also after a restart."""

    def answer(
        self, frames: list[Image.Image], instruction: str, settings: CaptionSettings, checkpoint: Callable[[], None]
    ) -> Answer:
        """`frames` are of one size. `checkpoint` raises to cancel."""


def caption_folder(
    options: DatasetOptions,
    settings: CaptionSettings,
    captioner: Captioner,
    roots: Roots,
    memo_dir: Path | None = None,
    progress: Progress = silent,
) -> str:
    """Returns the report. Each caption is on disk before the next is begun, and only ever within `roots`."""
    sources = find_sources(options, _EVERYTHING, roots, progress)
    entries = inventory(sources, memo_dir, progress)
    if not entries:
        raise KilnError(f"{sources.source} leads to no pictures or clips: name the folder that holds them.")
    job = _Job(sources, settings, captioner, roots)
    due = [entry for entry in entries if job.is_due(entry)]
    work = job.readable(due, memo_dir, progress) if due else []
    for folder in {_caption_file(entry).parent for entry, _ in work}:
        require_writable(roots.check(folder))
    for done, (entry, probe) in enumerate(work):
        job.caption(entry, probe, partial(progress, STAGE, done, len(work)))
    if work:
        progress(STAGE, len(work), len(work))
    return job.report(len(entries))


class _Job:
    def __init__(self, sources: Sources, settings: CaptionSettings, captioner: Captioner, roots: Roots) -> None:
        self._sources, self._settings, self._captioner, self._roots = sources, settings, captioner, roots
        self._name = job_name(settings, captioner.name)
        self._replacing = settings.existing_captions == REPLACE
        self._editor = CaptionEditor(roots)
        self._base = base_folder(sources.source)
        self._faults = Notes(self._base)
        self._counts: Counter[str] = Counter()
        self._written: list[str] = []
        self._asked: dict[str, None] = {}

    def is_due(self, entry: Entry) -> bool:
        text = (entry.caption.text or "").strip()
        if entry.source.media.left_out:
            self._counts[_LEFT_OUT] += 1
        elif text and not self._replacing:
            self._counts[_KEPT] += 1
        elif entry.source.references:
            self._skip(entry, _EDIT)
        elif entry.caption.file is None:
            self._skip(entry, entry.caption.problem)
        elif text and History(_caption_file(entry), self._roots).is_settled(self._name, text):
            self._counts[_SETTLED] += 1
        else:
            return True
        return False

    def readable(self, due: list[Entry], memo_dir: Path | None, progress: Progress) -> list[tuple[Entry, Probe]]:
        """Those that training would use."""
        files = [entry.media for subset in self._sources.subsets for entry in subset.entries]
        memo = ProbeCache(memo_dir, self._sources.source)
        try:
            probes = memo.read("pictures and clips", files, Prober(motion=True), progress)
        finally:
            memo.save(self._sources.scanner.seen)
        meant = _not_strays(self._sources, probes)
        work = []
        for entry in due:
            path = entry.source.media.path
            if path not in meant:
                self._counts[_OURS] += 1
            elif isinstance(probes[path], str):
                self._skip(entry, probes[path])
            else:
                work.append((entry, Probe(*probes[path])))
        return work

    def caption(self, entry: Entry, probe: Probe, checkpoint: Callable[[], None]) -> None:
        file, old = _caption_file(entry), entry.caption.text or ""
        checkpoint()
        try:
            text, cut = self._compose(entry, probe, checkpoint)
            self._editor.save(file, text, entry.caption.text if entry.caption.in_file else None)
        except (NoCaption, ChangedOnDisk) as error:
            self._skip(entry, str(error) if isinstance(error, NoCaption) else _EDITED)
            if self._replacing:
                History(file, self._roots).left(self._name, old)
            return
        if self._replacing:
            History(file, self._roots).wrote(self._name, text)
        if cut:
            self._faults.name(_CUT, entry.source.media.path)
        self._counts[_REPLACED] += entry.caption.in_file and old.strip() not in ("", text)
        self._written.append(f"{short_name(entry.source.media.path, self._base)}: {text}")

    def report(self, files: int) -> str:
        faults = [
            f"{problem} ({len(names):,}): {', '.join(names[:_NAMES_SHOWN])}{' and more' * (len(names) > _NAMES_SHOWN)}"
            for problem, names in self._faults.named().items()
        ]
        notes = self._sources.notes
        outcome = [f"Captioned {len(self._written):,} of {counted(files, 'file')} in {self._base.name}."]
        outcome += [f"{what}: {count:,}" for what, count in self._counts.items() if count]
        if skipped := [entry for entry in notes.skipped() if not entry.reason.startswith("left out")]:
            outcome.append(f"Not part of the dataset: {count_reasons(skipped)}")
        examples = ["", *self._written[:_EXAMPLES]] if self._written else []
        details = [f"Encoder: {self._captioner.name}", *(f"Asked: {instruction}" for instruction in self._asked)]
        return with_details([*faults, *notes.warnings(), *outcome, *examples], details)

    def _compose(self, entry: Entry, probe: Probe, checkpoint: Callable[[], None]) -> tuple[str, bool]:
        settings, frames = self._settings, []
        try:
            for frame in shown_frames(Path(entry.source.media.path), probe, settings):
                frames.append(frame)
                checkpoint()
        except (Unusable, OSError) as error:
            raise NoCaption(f"unreadable: {getattr(error, 'strerror', None) or error}") from error
        instruction = instruction_for(settings, len(frames), entry.regularisation)
        self._asked[instruction] = None
        answer = self._captioner.answer(frames, instruction, settings, checkpoint)
        trigger = "" if entry.regularisation else settings.trigger_word
        return with_trigger(cleaned(answer), trigger, settings.preset != "style"), answer.cut

    def _skip(self, entry: Entry, why: str) -> None:
        self._faults.name(f"Not captioned: {why}", entry.source.media.path)


def _caption_file(entry: Entry) -> Path:
    assert entry.caption.file
    return Path(entry.caption.file)


def _not_strays(sources: Sources, probes: dict[str, Any]) -> set[str]:
    """Also judged as if nothing had a caption: the first one in a folder of samples would make strays of the rest."""
    present = [replace(each, entries=[e for e in each.entries if not e.media.left_out]) for each in sources.subsets]
    bare = [
        replace(each, entries=[entry._replace(caption_file=None, caption=None) for entry in each.entries])
        for each in present
    ]
    contents, notes = Contents({}, probes, {}), Notes(sources.source)
    subsets = [*without_strays(present, contents, notes), *without_strays(bare, contents, notes)]
    return {entry.media.path for subset in subsets for entry in subset.entries}
