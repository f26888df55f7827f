"""Which folders may be touched, and paths as people paste them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .errors import KilnError

MAX_PATH_LENGTH = 4096

_QUOTES = ('""', "''", "“”", "‘’")
# Windows' file properties dialog wraps a path in invisible direction marks.
_PADDING = " \t\r\n\xa0\ufeff\u200b\u200e\u200f\u202a\u202c"
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_PATH = re.compile(r"^([a-z]:)?[/\\]|[/\\]\.\.[/\\]", re.I)
_UNSAFE_NAME = re.compile(r"[\x00-\x1f\ud800-\udfff]|^\.|\.$")
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)", re.I)
_FULL_WIDTH = {ord(sign): ord(sign) + 0xFEE0 for sign in '<>:"/\\|?*'}
"""What Windows forbids in a file name, and for each a look-alike that it allows and no page takes for markup."""
_MAX_NAME_BYTES = 200


class Roots:
    """The folders under which files may be read and written. `None` allows every path."""

    def __init__(self, folders: Sequence[Path] | None, remedy: str) -> None:
        self.folders = None if folders is None else tuple(dict.fromkeys(_resolve(folder) for folder in folders))
        self.remedy = remedy
        self._drives = {Path(folder).drive.lower() for folder in (*(folders or ()), *(self.folders or ()))}

    def check(self, path: Path) -> Path:
        """`path` with its links resolved, provided that it lies under a root. It need not exist."""
        resolved = Path(path) if self.is_foreign_share(path) else _resolve(path)
        if self.folders is None or any(resolved.is_relative_to(folder) for folder in self.folders):
            return resolved
        allowed = ", ".join(map(str, self.folders)) or "none"
        raise KilnError(f"{resolved} is outside the allowed folders ({allowed}): {self.remedy.rstrip('.')}.")

    def allows(self, path: Path) -> bool:
        try:
            self.check(path)
        except KilnError:
            return False
        return True

    def is_foreign_share(self, path: Path) -> bool:
        """Merely looking at a network share makes Windows log in to it, so one that holds no root is never touched."""
        drive = Path(path).drive.lower()
        return self.folders is not None and drive.startswith("\\\\") and drive not in self._drives


def _resolve(path: Path) -> Path:
    try:
        resolved = os.path.realpath(path)
        # At a link loop realpath gives up and only tidies the rest, which can leave links in its result.
        settled = os.path.realpath(resolved) == resolved
    except (OSError, ValueError, RecursionError) as error:
        raise KilnError(f"{str(path)[:200]!r} is not a usable path ({error}): correct it.") from error
    if not settled:
        raise KilnError(f"{path} leads through a loop of links: give the real path.")
    return Path(resolved)


ANYWHERE = Roots(None, "")


def clean_path(text: str) -> Path:
    """The path meant by `text`, which may carry quotes, blanks, backslashes or a leading `~`."""
    text = text.strip(_PADDING)
    while len(text) > 1 and text[0] + text[-1] in _QUOTES:
        text = text[1:-1].strip(_PADDING)
    if not text:
        raise KilnError("The path is empty: name a file or folder.")
    if len(text) > MAX_PATH_LENGTH:
        raise KilnError(f"The path {text[:60]!r}... is longer than {MAX_PATH_LENGTH} characters: shorten it.")
    if _CONTROL.search(text):
        raise KilnError(f"The path {text!r} holds a control character: type it again, with / between folders.")
    try:
        os.fsencode(text)
    except UnicodeError as error:
        raise KilnError(f"The path {text!r} holds a character that no file name can: type it again.") from error
    return Path(os.path.expanduser(text.replace("\\", "/")))


def portable_name(name: str, what: str, parent: Path) -> str:
    """`name` as an entry of `parent` that every system allows and no page takes for markup."""
    name = name.strip()
    entry = name.translate(_FULL_WIDTH)
    unsafe = _PATH.search(name) or _UNSAFE_NAME.search(name) or _WINDOWS_DEVICE.match(name)
    if not name or unsafe or len(entry.encode()) > _MAX_NAME_BYTES:
        raise KilnError(
            f"The {what} {name[:80]!r} cannot name a file in {parent}: use a short name on one line that is "
            "not a path or a Windows device, with no dot at either end."
        )
    return entry
