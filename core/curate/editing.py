"""Changing captions, and leaving files out and taking them back."""

import os
from functools import cache
from pathlib import Path

from ..data.limits import MAX_CAPTION_BYTES
from ..data.sources.scan import LEFT_OUT_SUFFIX, Listing, fold, stem_of
from ..errors import KilnError
from ..files import change, write_bytes
from ..held import patiently
from ..media.limits import Unusable
from ..media.text import is_binary, read_text
from ..media.types import MEDIA_SUFFIXES, suffix_of
from ..paths import Roots
from ..report import printable
from .inventory import TEXT_SUFFIXES
from .keeping import changing, keep_copy, put_away


class ChangedOnDisk(KilnError):
    def __init__(self, file: Path, text: str | None) -> None:
        super().__init__(f"{file.name} has changed on disk since it was read, and was left as it is: look at it again.")
        self.text = text


class CaptionEditor:
    """For one batch of edits, as it lists each folder once."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._captionable = cache(_captionable)

    def save(self, file: Path, text: str | None, was: str | None) -> str | None:
        """Writes `text` if the file still holds `was`, and returns what it then reads as. None stands for no file."""
        file = self._roots.check(file.parent) / file.name
        self._roots.check(file)
        if suffix_of(file.name) not in TEXT_SUFFIXES or fold(stem_of(file.name)) not in self._captionable(file.parent):
            raise KilnError(f"{file} is not the caption of a picture or clip beside it: load the dataset again.")
        text = None if text is None else _checked(text, file)
        with changing:
            if (found := _read(file)) == text:
                return text
            if found != was:
                raise ChangedOnDisk(file, found)
            if text is None:
                put_away(file, self._roots)
                return None
            if found is not None:
                keep_copy(file, self._roots)
            write_bytes(file, text.encode())
        return text


def leave_out(file: Path, out: bool, roots: Roots) -> None:
    """`file` is the name that it has while it is trained on."""
    if suffix_of(file.name) not in MEDIA_SUFFIXES:
        raise KilnError(f"{file} is not a picture or clip: only those can be left out.")
    file = roots.check(file.parent) / file.name
    aside = file.with_name(file.name + LEFT_OUT_SUFFIX)
    before, after = (file, aside) if out else (aside, file)
    with changing:
        if os.path.lexists(before) and os.path.lexists(after):
            raise KilnError(f"{before.name} and {after.name} both exist in {file.parent}: rename one of them.")
        if before.is_file():
            change(before, lambda: before.rename(after))
        elif not after.is_file():
            raise KilnError(f"{file} does not exist any more: load the dataset again.")


def _captionable(folder: Path) -> set[str]:
    media = Listing(folder).media if folder.is_dir() else []
    return {fold(base) for name in media for base in (name, stem_of(name))}


def _checked(text: str, file: Path) -> str:
    text = printable(text).replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\n")
    if len(text.encode()) > MAX_CAPTION_BYTES:
        raise KilnError(f"The caption for {file.name} is over {MAX_CAPTION_BYTES:,} bytes: shorten it.")
    if is_binary(text):
        raise KilnError(f"The caption for {file.name} holds a control character: type it again.")
    return text


def _read(file: Path) -> str | None:
    if not os.path.lexists(file):
        return None
    try:
        if not file.is_file():
            raise Unusable("not an ordinary file")
        return patiently(lambda: read_text(str(file), MAX_CAPTION_BYTES)).content
    except (Unusable, OSError) as error:
        raise KilnError(f"{file} cannot be read ({error}), so it was left as it is: move it away.") from error
