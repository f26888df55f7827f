import os
from pathlib import Path

import pytest
from comfy_server import QUIET, host_command
from kit import run_process

pytestmark = pytest.mark.host

INSIDE = Path(__file__).parent / "inside"


def test_the_patch_on_five_native_families(tmp_path):
    """The checks need the host's own environment, so they are a pytest run of their own there."""
    (tmp_path / "pytest.ini").write_text("[pytest]")
    options = ["-q", "--tb=short", "-c", tmp_path / "pytest.ini", "--confcutdir", INSIDE, "-p", "no:cacheprovider"]
    command = host_command(Path(pytest.__file__).with_name("__main__.py"))
    settings = QUIET | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    summary = run_process(*command, *options, INSIDE / "check_step_cache.py", cwd=tmp_path, env=os.environ | settings)
    assert " passed" in summary and "skipped" not in summary
