"""Where the third-party reference data lives."""

import json
import os
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
ORACLES = Path(os.environ.get("FRAMEKILN_ORACLES") or REPO.parent / "shared" / "oracles").resolve()


def oracle_json(name):
    return json.loads((ORACLES / name).read_text(encoding="utf-8"))
