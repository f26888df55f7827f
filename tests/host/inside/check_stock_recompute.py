"""Selective recomputation and compiled blocks, on the host's own code."""

from contextlib import contextmanager

import pytest
import torch
from stock_cases import UNET, WAN, Case, distance, state

# isort: split
from pack.core.accel import compile as compiler
from pack.core.progress import silent
from pack.core.report import Report
from pack.core.settings.train import TrainSettings
from pack.nodes.host.stock import session
from pack.nodes.host.stock.backward import compiling
from torch.utils.flop_counter import FlopCounterMode


@contextmanager
def passes(case, adapter, **settings):
    report, factors = Report(), list(adapter.parameters.values())

    def gradient():
        parts = torch.autograd.grad(case.our_error(network)[1], factors, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).double()

    with case.trainable.load(adapter, TrainSettings(**settings), silent, report) as network:
        network.check_gradients(case.batch(), 0.5, report)
        yield gradient, report


@pytest.mark.parametrize("spec", [WAN, UNET], ids=["DiT", "UNet"])
def test_more_room_means_less_work_and_the_same_gradient(tmp_path, monkeypatch, spec):
    case, flops, said = Case.of(spec, tmp_path), [], ""
    expected = case.gradient(adapter := case.adapter())
    for spare in (0, 2**17, 2**19, 2**30):
        monkeypatch.setattr(session, "free_bytes", lambda device, spare=spare: spare)
        with passes(case, adapter) as (gradient, report):
            gradient(), gradient()
            with FlopCounterMode(display=False) as counter:
                assert distance(gradient(), expected) < 1e-6
        flops.append(counter.get_total_flops())
        said += report.engaged["selective recompute"]
    print(flops, said)
    assert flops == sorted(flops, reverse=True) and flops[-1] < 0.8 * flops[0]
    assert all(words in said for words in ("everything", "products' outputs", "whole"))


@pytest.fixture
def graphs(monkeypatch):
    """Traces forward and backward as the compiler does, and runs the graphs as they are."""
    from torch._dynamo.backends.common import aot_autograd

    made = []
    traced = aot_autograd(fw_compiler=lambda graph, _: made.append(graph) or graph, bw_compiler=lambda graph, _: graph)
    monkeypatch.setattr(
        compiler, "_compile", lambda call, _, whole: torch.compile(call, fullgraph=whole, dynamic=True, backend=traced)
    )
    torch.compiler.reset()
    return made


def test_compiled_blocks_give_the_gradient_and_are_checked(tmp_path, monkeypatch, graphs):
    case = Case.of(WAN, tmp_path)
    expected, before = case.gradient(adapter := case.adapter()), state(case.stock.patcher)
    with passes(case, adapter, compile_blocks=True) as (gradient, report):
        assert "compile" in report.engaged, report.not_engaged
        compiled = len(graphs)
        assert distance(gradient(), expected) < 1e-5
    with passes(case, adapter, compile_blocks=True) as (gradient, report):  # As after a preview.
        gradient()
    assert 0 < compiled == len(graphs) and state(case.stock.patcher) == before

    monkeypatch.setattr(compiling, "_plain", lambda layer, dtype: (layer.weight.flip(0), layer.bias))
    torch.compiler.reset()
    with passes(case, adapter, compile_blocks=True) as (gradient, report):
        assert "differed" in report.not_engaged["compile"] and distance(gradient(), expected) < 1e-6


def test_blocks_whose_weights_the_host_patches_at_each_call_are_not_compiled(tmp_path, graphs):
    case = Case.of(WAN, tmp_path)
    case.stock.patcher.add_weight_wrapper("diffusion_model.blocks.0.ffn.0.weight", lambda weight: weight * 2)
    with passes(case, case.adapter(), compile_blocks=True) as (_, report):
        assert "cannot be compiled safely" in report.not_engaged["compile"] and not graphs
