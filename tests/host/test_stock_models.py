"""Training and the step cache on each architecture of stock-models.json, against the host's sampler and loader."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from comfy_server import QUIET, host_command
from oracles import ORACLES, oracle_json
from packaging.version import Version

pytestmark = [pytest.mark.oracle, pytest.mark.host]

CASES = oracle_json("stock-models.json") if ORACLES.is_dir() else {}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One process for all cases. It yields the host's version, and a function from a case to its figures."""
    command = host_command(Path(__file__).parent / "inside" / "stock_figures.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("host"), env=os.environ | QUIET, **pipes) as process:

        def figures(case):
            print(json.dumps(case), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield Version(json.loads(process.stdout.readline())), figures


@pytest.mark.parametrize("name", CASES)
def test_stock_models(host, name):
    version, figures = host
    if Version(CASES[name].get("since", "0")) > version:
        pytest.skip(f"needs ComfyUI {CASES[name]['since']}")
    found = figures(CASES[name])
    print(found)
    assert "error" not in found, found["error"]
    assert max(found["gradient errors"]) < 3e-3 and found["kept changes nothing"]
    assert found["report"]["gradient self-check"].startswith("passed")
    assert int(found["report"]["gradient checkpointing"].split()[0]) > 0
    before, after = found["losses"]
    assert after < before
    matched, saved, trained = found["keys"]
    assert matched == saved == trained
    assert found["loader error"] < 1e-3, "of the LoRA's effect"
    assert all(0 < ours < fewer for ours, fewer in found["step cache"])
    assert found["samples as before"] and found["changed"] == []
