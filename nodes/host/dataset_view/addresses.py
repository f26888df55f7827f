"""How the page names a file: the number of a data folder, and a path within it. No other file has a name."""

import os
from pathlib import Path, PurePath
from urllib.parse import quote, unquote_to_bytes

from ....core.errors import KilnError
from .. import folders


class Addresses:
    def __init__(self) -> None:
        self.roots = folders.data_roots()
        self._prefixes = [os.path.join(folder, "") for folder in self.roots.folders or ()]

    def of(self, path: str) -> str | None:
        """Percent-encoded, as a name on disk need not be valid Unicode."""
        for number, prefix in enumerate(self._prefixes):
            if path.startswith(prefix):
                return f"{number}/{quote(os.fsencode(path[len(prefix) :]))}"
        return None

    def path(self, address: str) -> Path:
        """It lies within the roots, also once its links are resolved."""
        number, _, rest = address.partition("/")
        prefix = dict(enumerate(self._prefixes)).get(int(number) if number.isdecimal() and len(number) < 4 else -1)
        relative = PurePath(os.fsdecode(unquote_to_bytes(rest.encode(errors="replace"))))
        stream = os.name == "nt" and ":" in str(relative)
        if not (prefix and relative.parts) or relative.anchor or ".." in relative.parts or stream:
            raise KilnError(f"{address[:200]!r} is not a file of a dataset: load the dataset again.")
        self.roots.check(path := Path(prefix, relative))
        return path
