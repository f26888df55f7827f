"""MagCache tables that others measured, with their credit in the file. Light to import."""

import json
from functools import cache
from pathlib import Path
from typing import Any

_FILE = Path(__file__).resolve().parents[3] / "assets" / "magcache-tables.json"


@cache
def tables() -> dict[str, dict[str, Any]]:
    return json.loads(_FILE.read_bytes())["tables"]
