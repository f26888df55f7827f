import sys
from pathlib import Path

import pytest
from hypothesis import settings
from oracles import ORACLES, REPO

# `python -m pytest` puts the repository root on the path, where our folders would hide other packages.
sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != REPO]

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("oracle") and not ORACLES.is_dir():
        pytest.skip("no reference data: set FRAMEKILN_ORACLES")
