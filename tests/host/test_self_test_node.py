"""The Self-Test node in a real server."""

import re
from pathlib import Path

import pytest
from comfy_server import Failure, example

pytestmark = [pytest.mark.host, pytest.mark.slow]


def test_it_passes_with_the_stock_model_writes_nothing_and_runs_again_until_cancelled(server):
    files = set(server.base.rglob("*"))
    (report,) = server.run(example("self_test"))["1"]["text"]
    assert report.startswith("Framekiln Self-Test passed: 0 failed"), report
    assert re.search(r"^- train-and-resume-stock: .* bit for bit$", report, re.M)
    assert f"ComfyUI: {server.call('/system_stats')['system']['comfyui_version']}" in report
    assert "/" not in report and Path.home().name not in report
    assert set(server.base.rglob("*")) == files

    job = server.queue(example("self_test"))
    server.until(lambda: server.call("/queue")["queue_running"])
    server.cancel()
    with pytest.raises(Failure, match="interrupted"):
        server.result(job)
