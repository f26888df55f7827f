import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from kit import run_process
from torch.utils._python_dispatch import TorchDispatchMode

from framekiln.kernels.gate import RowGate
from framekiln.kernels.int8 import launch, ops, reference
from framekiln.kernels.int8.launch import LONG, SHORT_TILING, TILINGS, TritonProducts

from . import int8_cases as cases

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
SHARED_KIB = {86: 99, 75: 64, 80: 163, 89: 99, 90: 227, 120: 99}
"""The most shared memory that one thread block may have, by compute capability."""


def distance(found, expected):
    return (found.double() - expected.double()).norm() / expected.double().norm()


@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.parametrize("tokens", [3, 2050])
def test_the_reference_is_the_float_product_to_the_inputs_rounding(tokens, per_row):
    x, weight, scale, bias, gradient = cases.random_case(tokens, 48, 80, per_row=per_row)
    dense = weight * scale
    assert 1e-3 < distance(reference.linear(x, weight, scale, bias) - bias, x @ dense.T) < 0.012
    assert 1e-3 < distance(reference.input_gradient(gradient, weight, scale), gradient @ dense) < 0.012


def test_the_reference_at_edge_values():
    cases.check_edge_values(reference)


def test_a_dispatch_mode_sees_one_operator_with_an_output_of_its_own():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    x, weight, scale, bias, gradient = cases.random_case(6, 16, 32)
    x, gradient, seen = x.view(2, 3, 32), gradient.view(2, 3, 16), []
    with Watch():
        results = ops.int8_linear(x, weight, scale, bias), ops.int8_input_gradient(gradient, weight, scale)
    assert seen == ["framekiln.int8_linear.default", "framekiln.int8_input_gradient.default"]
    assert [(result.shape, result._base) for result in results] == [(gradient.shape, None), (x.shape, None)]
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.int8_linear, (x, weight, scale, bias), test_utils=checks)
    torch.library.opcheck(ops.int8_input_gradient, (gradient[:0], weight, scale), test_utils=checks)


def test_arguments_that_a_kernel_would_overrun_are_refused():
    x, weight, scale, bias, _ = cases.random_case(6, 16, 32)
    for wrong in ((x[:, 1:], weight, scale), (x, weight, scale[1:]), (x, weight, scale, bias[1:])):
        with pytest.raises(ValueError, match="do not fit"):
            ops.int8_linear(*wrong)
    with pytest.raises(ValueError, match="an int8 matrix"):
        ops.int8_linear(x, weight.float(), scale)


def test_the_gate_checks_a_sample_once_for_short_inputs_and_once_for_long():
    sampled = []
    gate = RowGate("doubling", lambda x: x + x, lambda x: sampled.append(len(x)) or 2 * x, tolerance=0.01, long=1000)
    for x in (torch.zeros(5, 4), torch.ones(7, 4), torch.ones(900, 4), torch.ones(5000, 4), torch.ones(1001, 4)):
        assert torch.equal(gate(x), 2 * x)
    assert sampled == [5, 7, 256] and gate.status.why_not is None


@pytest.mark.parametrize("fault", ["last row", "nan", "rows", "raises"])
def test_the_gate_turns_a_wrong_product_off(fault):
    def fast(x):
        result = 2 * x
        result[-1] *= {"last row": 1.02, "nan": torch.nan, "rows": 1}[fault]
        return result[1:] if fault == "rows" else result

    gate, x = RowGate("doubling", fast, lambda x: 2 * x, tolerance=0.01, long=1000), torch.rand(3000, 4)
    x[-1] /= 1000  # A small token counts as much as a large one.
    assert torch.equal(gate(x), 2 * x) and "turned off" in gate.failure


@pytest.mark.parametrize(
    ("capability", "installed", "why"),
    [((8, 6), True, None), ((7, 5), True, "RTX 30"), ((8, 9), False, "not installed")],
)
def test_where_the_kernels_run(monkeypatch, capability, installed, why):
    monkeypatch.setattr(launch, "has_triton", lambda: installed)
    assert why in ops.obstacle(capability) if why else ops.obstacle(capability) is None


def offline(*arguments, **environment):
    script = Path(__file__).with_name("int8_offline.py")
    return run_process(sys.executable, "-P", script, *map(str, arguments), env=os.environ | environment)


@needs_triton
def test_interpreted_at_awkward_shapes_and_edge_values():
    offline("shapes", TRITON_INTERPRET="1")


@pytest.mark.slow
@needs_triton
def test_the_kernels_compile_to_tensor_cores_and_fit_each_card(tmp_path):
    built = json.loads(offline("build", *SHARED_KIB, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)))
    assert len(built) == len(TILINGS) + 3 * len(SHARED_KIB)
    for entry in built:
        product = entry["kernel"] in ("long", "short")
        if product and entry["capability"] == 75:
            assert not entry["tensor_cores"], "Triton can serve RTX 20 cards now: lift the obstacle"
        else:
            assert entry["shared"] <= SHARED_KIB[entry["capability"]] * 1024 and entry["tensor_cores"] == product


@pytest.mark.gpu
@pytest.mark.real_kernels
@needs_triton
@pytest.mark.parametrize("tiling", [*TILINGS, SHORT_TILING])
def test_launches_of_each_tiling(tiling):
    products = TritonProducts([tiling])
    cases.check_against_reference(products, (LONG + 77, 2048, 8192), dtype=torch.bfloat16, device="cuda")


@pytest.mark.gpu
@pytest.mark.real_kernels
@needs_triton
def test_launches_at_awkward_shapes_and_edge_values():
    products = TritonProducts()
    cases.check_against_reference(products, (41, 48, 80), dtype=torch.float16, per_row=False, device="cuda")
    cases.check_against_reference(products, (1, 7, 1100), biased=False, device="cuda")
    cases.check_edge_values(products, "cuda")


@pytest.mark.gpu
@pytest.mark.real_kernels
@needs_triton
def test_launches_pass_the_gate_and_then_never_wait_for_the_card():
    x, weight, scale, bias, gradient = cases.random_case(3 * LONG, 512, 256, torch.bfloat16, "cuda")
    ops.start_run()
    try:
        for tokens in (3 * LONG, 2 * LONG + 1):
            output = ops.int8_linear(x[:tokens], weight, scale, bias)
            ops.int8_input_gradient(gradient[:tokens], weight, scale)
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(status.how and not status.why_not for status in ops.statuses())
    cases.assert_same(output, reference.linear(x[:tokens], weight, scale, bias))
