"""JSON records that a run can do without, so that a damaged one counts as missing."""

import json
import zlib
from pathlib import Path
from typing import Any

from ...files import read_bytes, write_bytes
from .folder import FORMAT


def write_rows(path: Path, rows: list[Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT, "crc32": _checksum(rows), "rows": rows}).encode() + b"\n")


def read_rows(path: Path) -> list[Any]:
    try:
        record = json.loads(read_bytes(path))
        return record["rows"] if record["format"] == FORMAT and record["crc32"] == _checksum(record["rows"]) else []
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def _checksum(rows: list[Any]) -> int:
    return zlib.crc32(json.dumps(rows).encode())
