"""A stock model's training step waits for the card once, but for what the host's own forward adds."""

import json
import os
from pathlib import Path

import pytest
import stand_in_card
import torch
from comfy_server import QUIET, host_command
from kit import run_process
from oracles import REPO

pytestmark = [pytest.mark.host, pytest.mark.slow]

HOSTS_OWN = {"Flux": [], "WAN21_T2V": ["model.py"]}
"""Wan makes its timestep's frequencies in RAM."""


def test_a_stock_step_syncs_once(tmp_path):
    if not torch.cuda.is_available() and (reason := stand_in_card.unavailable_reason()):
        pytest.skip(reason)
    command = host_command(Path(__file__).parent / "inside" / "stock_syncs.py")
    lines = run_process(*command, *HOSTS_OWN, cwd=tmp_path, env=os.environ | QUIET).splitlines()
    found = {name: sites for line in lines if line.startswith("{") for name, sites in json.loads(line).items()}
    assert found.keys() == HOSTS_OWN.keys()
    for name, sites in found.items():
        files = [Path(site.rpartition(":")[0]) for site, count in sites.items() for _ in range(count)]
        assert [file.name for file in files if REPO in file.parents] == ["trainer.py"], sites
        assert {file.name for file in files if REPO not in file.parents} <= set(HOSTS_OWN[name]), sites
