"""Selective recomputation and compiled blocks, on the host's own code."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from stock_cases import UNET, WAN, Case, distance, state

# isort: split
from pack.core.accel import compile as compiler
from pack.core.progress import silent
from pack.core.report import Report
from pack.core.settings.train import TrainSettings
from pack.nodes.host.stock import network, session
from pack.nodes.host.stock.backward import compiling
from torch.utils.flop_counter import FlopCounterMode


@contextmanager
def passes(case, adapter, **settings):
    report, factors = Report(), list(adapter.parameters.values())

    def gradient():
        parts = torch.autograd.grad(case.our_error(loaded)[1], factors, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).double()

    with case.trainable.load(adapter, TrainSettings(**settings), silent, report) as loaded:
        loaded.check_gradients(case.batch(), 0.5, report)
        yield gradient, report


@pytest.mark.parametrize("spec", [WAN, UNET], ids=["DiT", "UNet"])
def test_more_room_means_less_work_and_the_same_gradient(tmp_path, monkeypatch, spec):
    """From more room than it needs, down by steps until every block is recomputed whole."""
    case, flops, spare = Case.of(spec, tmp_path), {}, 2**24
    expected = case.gradient(adapter := case.adapter())
    monkeypatch.setattr(session, "free_bytes", lambda device: 2**24)
    room = network.StockNetwork._room
    monkeypatch.setattr(network.StockNetwork, "_room", lambda *args: replace(room(*args), spare=lambda _: spare))
    with passes(case, adapter) as (gradient, report):
        gradient()
        for spare in (2**24, *(2**power for power in range(18, 11, -1)), 0):
            with FlopCounterMode(display=False) as counter:
                assert distance(gradient(), expected) < 1e-6, spare
            flops[report.engaged["selective recompute"]] = counter.get_total_flops()
    print(flops)
    counts = list(flops.values())
    assert counts == sorted(counts) and counts[0] < 0.8 * counts[-1]
    assert all(words in " ".join(flops) for words in ("everything", "products' outputs", "whole"))


@pytest.fixture
def graphs(monkeypatch):
    """Traces forward and backward as the compiler does, and runs the graphs as they are."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    made = []
    traced = aot_autograd(
        fw_compiler=lambda graph, _: made.append(graph) or make_boxed_func(graph),
        bw_compiler=lambda graph, _: make_boxed_func(graph),
    )
    monkeypatch.setattr(
        compiler, "_compile", lambda call, _, whole: torch.compile(call, fullgraph=whole, backend=traced)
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
