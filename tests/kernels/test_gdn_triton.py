import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from oracles import ORACLES, REPO

from framekiln.kernels.gdn.launch import TILINGS, TritonScan
from framekiln.kernels.gdn.reference import plain
from framekiln.kernels.gdn.scan import GdnScan

from . import gdn_cases as cases

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

REAL = (1, 20, 112, 4, 880)
SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}
"""The most shared memory that one thread block may have, by compute capability."""


def run_offline(*arguments, **environment):
    command = [sys.executable, "-P", Path(__file__).with_name("gdn_offline.py"), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(REPO / "tests/support"), "OMP_NUM_THREADS": "1"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The jobs of gdn_offline.py by name, two at a time."""
    pool, cache = ThreadPoolExecutor(2), str(tmp_path_factory.mktemp("triton"))
    jobs = {"build": pool.submit(run_offline, "build", *SHARED_KIB, TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache)}
    for name in ("shapes", "spread", *(["golden"] if ORACLES.is_dir() else [])):
        jobs[name] = pool.submit(run_offline, name, TRITON_INTERPRET="1")
    yield jobs
    pool.shutdown(cancel_futures=True)


def test_interpreted_at_awkward_shapes(offline):
    offline["shapes"].result()


def test_interpreted_nan_and_inf_reach_the_same_places(offline):
    offline["spread"].result()


@pytest.mark.oracle
def test_gdn_scan_interpreted(offline):
    offline["golden"].result()


def test_every_tiling_compiles_and_fits_each_card(offline):
    built = json.loads(offline["build"].result())
    for capability, limit in SHARED_KIB.items():
        for name, tilings in TILINGS.items():
            mine = [entry for entry in built if (entry["kernel"], entry["capability"]) == (name, capability)]
            assert len(mine) >= len(tilings)
            assert all(entry["cubin"] > 0 and entry["shared"] <= limit * 1024 for entry in mine)


def test_every_kernel_has_choices_to_tune_by_shape():
    for kernel in TritonScan().kernels.values():
        assert len(kernel.configs) > 1 and "SIZE" in kernel.keys


@pytest.mark.gpu
@pytest.mark.real_kernels
@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (2, 3, 14, 3, 11), (1, 2, 70, 5, 67), REAL])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("camera", [False, True])
def test_launches(shape, transposed, camera):
    for frame_beta in (False, True):
        options = {"transposed": transposed, "camera": camera, "frame_beta": frame_beta}
        cases.check_against_reference(TritonScan(), shape, device="cuda", **options)


@pytest.mark.gpu
@pytest.mark.real_kernels
@pytest.mark.parametrize("index", range(max(map(len, TILINGS.values()))))
def test_launches_of_each_tiling(index):
    scan = TritonScan({name: [tilings[index % len(tilings)]] for name, tilings in TILINGS.items()})
    cases.check_against_reference(scan, REAL, transposed=True, device="cuda")
    cases.check_spread(scan, device="cuda")


@pytest.mark.gpu
@pytest.mark.real_kernels
@pytest.mark.parametrize("verified", [False, True])
def test_graph_replay_on_changed_inputs_and_states(verified):
    scan = GdnScan()
    chunk, state = cases.random_case(REAL, transposed=True, device="cuda")
    (scan if verified else plain)(chunk, state)  # cuBLAS cannot set itself up during a capture.
    scan.start_run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = scan(chunk, state)
    status = scan.statuses()[0]
    assert (bool(status.how), bool(status.why_not)) == (verified, not verified)
    for seed in (1, 2):
        new_chunk, new_state = cases.random_case(REAL, transposed=True, seed=seed, device="cuda")
        for static, new in zip((*chunk, *state), (*new_chunk, *new_state), strict=True):
            static.copy_(new)
        graph.replay()
        cases.assert_same(result, plain(new_chunk, new_state))
