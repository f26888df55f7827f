"""Which replacing jobs have been at a caption, so that a job goes on after a cancel and is never done twice.

The record lies beside the old texts, so it moves with the dataset and outlives a cleared cache.
"""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path

from ..errors import KilnError
from ..files import read_bytes, write_json
from ..paths import Roots
from ..settings.caption import CaptionSettings
from .keeping import PREVIOUS

FORMAT = 1


def job_name(settings: CaptionSettings, encoder: str) -> str:
    """Settings at their defaults do not count, so a release that adds one starts no new job."""
    usual = asdict(CaptionSettings())
    return _digest(ascii([encoder, sorted(pair for pair in asdict(settings).items() if pair[1] != usual[pair[0]])]))


class History:
    """Of one caption file. For each job, a digest of the text that it wrote, or of that which it failed to replace."""

    def __init__(self, caption: Path, roots: Roots) -> None:
        self._file = roots.check(caption.parent / PREVIOUS / "jobs" / f"{_digest(caption.name)}.json")
        self._written: dict[str, str] = {}
        self._left: dict[str, str] = {}
        if not os.path.lexists(self._file):
            return
        try:
            record = json.loads(read_bytes(self._file))
            if record["format"] != FORMAT:
                raise ValueError
            self._written, self._left = dict(record["written"]), dict(record["left"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise KilnError(
                f"{self._file}, which tells whether {caption.name} was replaced before, cannot be read: "
                "delete it to have that caption replaced."
            ) from error

    def is_settled(self, job: str, text: str) -> bool:
        """Whether `text` is the job's own, or was edited since the job came by. Another job's text is neither."""
        now = _digest(text)
        if now in self._written.values():
            return self._written.get(job) == now
        return job in self._written or self._left.get(job, now) != now

    def wrote(self, job: str, text: str) -> None:
        self._written[job] = _digest(text)
        self._save()

    def left(self, job: str, text: str) -> None:
        self._left[job] = _digest(text)
        self._save()

    def _save(self) -> None:
        write_json(self._file, {"format": FORMAT, "written": self._written, "left": self._left})


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="backslashreplace")).hexdigest()[:24]
