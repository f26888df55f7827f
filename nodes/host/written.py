"""Noticing that files which a node wrote are gone or changed, so that the host does not answer for it from memory."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

_stamps: dict[str, dict[str, tuple[int, int] | None]] = defaultdict(dict)
"""By node id. Earlier files stay, as the host may still hold the results that name them."""
_losses: Counter[str] = Counter()


def remember(node: str, files: Iterable[Path | str]) -> None:
    """At the end of `execute`, with the files that its result stands for."""
    _stamps[node] |= {str(file): _stamp(file) for file in files}


def fingerprint(node: str) -> int:
    """Changes when something else deletes or changes one of the node's files, and not when the node writes them."""
    lost = [file for file, stamp in _stamps[node].items() if _stamp(file) != stamp]
    for file in lost:
        del _stamps[node][file]
    _losses[node] += bool(lost)
    return _losses[node]


def _stamp(file: Path | str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
