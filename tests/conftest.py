import gc
import sys
from pathlib import Path

from oracles import ORACLES, REPO

# `python -m pytest` puts the repository root on the path, where our folders would hide other packages.
sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != REPO]

import pytest
import stand_in_card
import torch
from comfy_server import Server, host_python
from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# At the default, walking the objects of torch and diffusers takes up to a tenth of the time.
gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--stand-in-card", action="store_true", help="run the tests that need CUDA on a stand-in card")


def pytest_configure(config):
    if config.getoption("--stand-in-card") and not stand_in_card.unavailable_reason():
        stand_in_card.adapt_pack(stand_in_card.install(capability=(8, 9)))


def pytest_collection_modifyitems(config, items):
    """Other tests would take the stand-in for a card to use."""
    if config.getoption("--stand-in-card"):
        items[:] = [item for item in items if item.get_closest_marker("gpu") or "card" in item.fixturenames]


def pytest_runtest_setup(item):
    if item.get_closest_marker("oracle") and not ORACLES.is_dir():
        pytest.skip("no reference data: set FRAMEKILN_ORACLES")
    if item.get_closest_marker("host") and not host_python():
        pytest.skip("no ComfyUI with a .venv or venv: set COMFYUI_PATH")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(_without_a_card())
    if item.get_closest_marker("real_kernels") and stand_in_card.installed():
        pytest.skip("needs a real GPU's kernels")


def _without_a_card():
    return stand_in_card.unavailable_reason() or "needs CUDA or the stand-in card: `make test-card` runs it"


@pytest.fixture
def card():
    """The stand-in, for its counts. What a test changes about it is put back."""
    installed = stand_in_card.installed() or pytest.skip(_without_a_card())
    with installed.restored():
        yield installed


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keeps the command line's profiles and caches out of the developer's own."""
    from framekiln.core.cli import options

    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(options, "home", lambda: home / "framekiln")


@pytest.fixture(autouse=True)
def seeded():
    """Otherwise a test's random tensors depend on which tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One per file: files reach workers in any order, and must not see each other's models and outputs."""
    if not host_python():
        pytest.skip("no ComfyUI with a .venv or venv: set COMFYUI_PATH")
    with Server(tmp_path_factory.mktemp("comfy")) as running:
        yield running
