"""int8 products on int8 files, through the stock loader."""

from contextlib import contextmanager

import pytest
import torch
from check_stock_formats import dequantized, loaded
from stock_cases import distance

# isort: split
import comfy_kitchen
from pack.core.progress import silent
from pack.core.report import Report
from pack.core.settings.train import TrainSettings
from pack.kernels.int8 import ops, reference
from pack.nodes.host.int8_kernels import KitchenProducts
from pack.nodes.host.stock.backward import int8


@contextmanager
def training(case, adapter, setting, report):
    with case.trainable.load(adapter, TrainSettings(int8_products=setting), silent, report) as network:
        yield network


def gradient(case, adapter, setting, report):
    with training(case, adapter, setting, report) as network:
        parts = torch.autograd.grad(case.our_error(network)[1], [*adapter.parameters.values()], materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("form", ["int8", "ConvRot int8"])
def test_gradients_in_int8_are_the_dense_ones_to_the_rounding_and_pass_the_self_check(tmp_path, form):
    case, report = loaded(tmp_path, form), Report()
    adapter, before = case.adapter(), case.hosts_error()[0]
    exact = dequantized(case).gradient(adapter)
    own, forward, both = (gradient(case, adapter, setting, report) for setting in ("off", "forward", "both"))
    print(form, [distance(each, exact) for each in (own, forward, both)])
    assert max(distance(forward, exact), distance(both, exact)) < 2 * distance(own, exact)
    assert distance(both, forward) > 1e-3 and "forward and backward" in report.engaged["int8 products"]
    assert {"int8 products", "gradient self-check"} <= case.train(steps=1, int8_products="both").report.engaged.keys()
    assert torch.equal(case.hosts_error()[0], before)


def test_a_wrong_rotation_is_caught_before_it_gives_a_gradient(tmp_path, monkeypatch):
    case, report = loaded(tmp_path, "ConvRot int8"), Report()
    monkeypatch.setattr(int8, "rotation", lambda layer, device: torch.eye(256))
    adapter = case.adapter()
    assert torch.equal(gradient(case, adapter, "both", report), gradient(case, adapter, "off", Report()))
    assert "differ" in report.not_engaged["int8 products"] and "int8 products" not in report.engaged


def test_a_file_without_int8_is_reported(tmp_path):
    case, report = loaded(tmp_path, "bf16"), Report()
    with training(case, case.adapter(), "both", report):
        assert "load an int8 file" in report.not_engaged["int8 products"]


@pytest.mark.parametrize("scale", [torch.tensor(2e-4), torch.linspace(1e-5, 2e-4, 48)[:, None]])
def test_the_hosts_product_passes_the_gate_both_ways_with_small_fp16_gradients(scale):
    route = ops.Route.of(KitchenProducts(), ops.HOST_TOLERANCE)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-127, 128, (48, 64), generator=generator, dtype=torch.int8)
    x, small = torch.randn(40, 64, generator=generator), (torch.randn(40, 48, generator=generator) / 100).half()
    route.forward(x, weight, scale, torch.ones(48))
    found = route.backward(small, weight, scale)
    assert route.forward.status.how and route.backward.status.how
    assert distance(found, reference.input_gradient(small, weight, scale)) < 0.01


def test_the_hosts_unfused_product_is_not_taken_for_a_fused_one():
    with comfy_kitchen.use_backend("eager"):
        assert "CUDA 13" in KitchenProducts().obstacle((8, 6))
