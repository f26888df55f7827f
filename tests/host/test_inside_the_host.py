"""The checks in inside/ need the host's own environment, so they are pytest runs of their own there."""

import os
from pathlib import Path

import pytest
from comfy_server import QUIET, host_command
from kit import run_process
from oracles import ORACLES

pytestmark = pytest.mark.host

INSIDE = Path(__file__).parent / "inside"


def check(folder, pattern, **environment):
    (folder / "pytest.ini").write_text("[pytest]")
    options = ["-q", "-rs", "--tb=short", "-c", folder / "pytest.ini", "--confcutdir", INSIDE, "-p", "no:cacheprovider"]
    command = host_command(Path(pytest.__file__).with_name("__main__.py"))
    environment = os.environ | QUIET | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | environment
    return run_process(*command, *options, *sorted(INSIDE.glob(pattern)), cwd=folder, env=environment)


def all_passed(summary):
    return " passed" in summary and "skipped" not in summary


def test_the_step_cache_on_five_native_families(tmp_path):
    assert all_passed(check(tmp_path, "check_*_cache.py"))


def test_stock_training_with_planted_faults_quantized_files_and_offloading(tmp_path):
    assert all_passed(check(tmp_path, "check_stock_*.py"))


@pytest.mark.slow
def test_the_host_and_our_families_make_room_for_each_other(tmp_path):
    assert all_passed(check(tmp_path, "check_sharing.py"))


@pytest.mark.oracle
def test_edits_start_frames_and_sound_against_the_hosts_own_nodes(tmp_path):
    assert all_passed(check(tmp_path, "check_tasks.py", STOCK_MODELS=str(ORACLES / "stock-models.json")))


@pytest.mark.slow
def test_an_edit_is_learned(tmp_path):
    assert all_passed(check(tmp_path, "check_edit_learning.py"))


@pytest.mark.slow
def test_a_pretrained_model_from_elsewhere_learns_from_photographs(tmp_path):
    summary = check(tmp_path, "check_outside_model.py", HF_HUB_OFFLINE=os.environ.get("HF_HUB_OFFLINE", "0"))
    if "could not be downloaded" in summary:
        pytest.skip("google/ddpm-cifar10-32 could not be downloaded")
    assert all_passed(summary)
