"""Showing and changing single files for the page."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....core.curate.editing import CaptionEditor, ChangedOnDisk, leave_out
from ....core.curate.thumbnails import thumbnail_jpeg
from ....core.data.sources.scan import LEFT_OUT_SUFFIX, stamp_of
from ....core.errors import KilnError, explained
from ....core.files import change, write_bytes
from ....core.media.limits import Unusable
from ....core.media.types import CLIP_SUFFIXES, MEDIA_SUFFIXES, suffix_of
from .. import folders
from .addresses import Addresses

_SIDES = {"tile": 384, "whole": 1600}


def media_file(address: str, suffixes: Any = MEDIA_SUFFIXES) -> Path:
    """A link must also lead to such a file."""
    addresses = Addresses()
    path = addresses.path(address)
    real = addresses.roots.check(path if os.path.lexists(path) else path.with_name(path.name + LEFT_OUT_SUFFIX))
    if not (suffix_of(real.name.removesuffix(LEFT_OUT_SUFFIX)) in suffixes and real.is_file()):
        raise KilnError(f"{path} is not a picture or clip that can be shown: load the dataset again.")
    return real


def clip_file(address: str) -> Path:
    return media_file(address, CLIP_SUFFIXES)


def thumbnail(address: str, whole: bool) -> bytes:
    """Tiles are kept in the host's temporary folder, which it empties when it starts."""
    path = media_file(address)
    kept = folders.thumbnails() / f"{hashlib.sha256(ascii((path, stamp_of(path.stat()))).encode()).hexdigest()}.jpg"
    if not whole and kept.exists():
        return kept.read_bytes()
    try:
        data = thumbnail_jpeg(path, _SIDES["whole" if whole else "tile"])
    except Unusable as error:
        raise KilnError(f"{path.name} cannot be shown ({error}): replace it, or leave it out.") from error
    if not whole:
        with suppress(KilnError):
            write_bytes(kept, data, durable=False)
    return data


def save_captions(edits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An answer for each: the `text` that the file now holds, or an `error`, or both if someone else changed it."""
    addresses, editor = Addresses(), CaptionEditor(folders.editable_roots())
    answers: list[dict[str, Any]] = []
    for edit in edits:
        try:
            with explained():
                answers.append({"text": editor.save(addresses.path(edit["file"]), edit["text"], edit["was"])})
        except ChangedOnDisk as error:
            answers.append({"error": str(error), "text": error.text})
        except KilnError as error:
            answers.append({"error": str(error)})
    return answers


def set_left_out(edits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    addresses, roots = Addresses(), folders.editable_roots()
    answers: list[dict[str, Any]] = []
    for edit in edits:
        try:
            with explained():
                leave_out(addresses.path(edit["file"]), edit["out"], roots)
            answers.append({})
        except KilnError as error:
            answers.append({"error": str(error)})
    return answers


def make_folder(name: str) -> str:
    """Returns the name that it has on disk."""
    folder = folders.named(folders.dataset_folders()[0], name, "folder name")
    if os.path.lexists(found := folders.data_path(folder.name)):
        raise KilnError(f"{found} exists already: choose it from the list, or give another name.")
    change(folder, lambda: folder.mkdir(parents=True))
    return folder.name
