"""Selective recomputation, and the fast paths that a run times, records and gives up."""

import itertools
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import kit
import pytest
import torch
from accelerated import accelerated
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from framekiln.core import timing
from framekiln.core.accel import compile as compiler
from framekiln.core.accel.kept_outputs import DivergedError, Keep, KeptOutputs
from framekiln.core.accel.recompute import fill
from framekiln.core.cache.batch import Batch
from framekiln.core.families.opening import open_model
from framekiln.core.model import memory
from framekiln.core.pipeline.trainable import FamilyNetwork, FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings
from framekiln.core.settings.workload import Workload
from framekiln.core.train.objective import training_loss

ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
SIDE = 128


@contextmanager
def passes(model, monkeypatch, spare, **settings):
    """Yields a function for one pass, which gives the gradient, and the report. `spare` is beyond the least need."""
    settings = TrainSettings(rank=2, **settings)
    adapter, report, generator = kit.adapter_for(model, settings), Report(), torch.Generator().manual_seed(0)
    factors = list(adapter.parameters.values())
    for factor in factors:
        factor.data.copy_(torch.randn(factor.shape, generator=generator) / 50)
    workload = Workload(1, SIDE, SIDE, trained_values=sum(factor.numel() for factor in factors))
    least = memory.estimate(model, workload, kit.CPU).denoiser
    monkeypatch.setattr(memory, "budget", lambda *_: None if spare is None else least + spare)
    with model.use(model.family.text_roles, kit.CPU) as loaded:
        text = model.family.encode_text(loaded, "a red circle")

    def gradient(side=SIDE):
        generator = torch.Generator().manual_seed(1)
        latents = torch.randn(1, *model.family.latent_shape(model.spec("vae"), 1, side, side), generator=generator)
        loss = training_loss(network, Batch((), latents, (text,), torch.ones(1)), torch.tensor([0.5]), generator)
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, factors, materialize_grads=True)])

    with FamilyTrainable(model, kit.CPU).load(adapter, settings, silent, report) as network:
        yield gradient, report


def counted(work):
    """The result, the calls of attention's forward, and the products' FLOPs."""
    with FlopCounterMode(display=False, custom_mapping={ATTENTION: lambda *_, **__: 1}) as counter:
        result = work()
    counts = Counter(counter.get_flop_counts()["Global"])
    return result, counts.pop(ATTENTION, 0), counts.total()


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15"])
def test_more_room_means_less_work_and_the_same_gradient(name, monkeypatch):
    model, work, said = open_model(name), [], ""
    with passes(model, monkeypatch, None, gradient_checkpointing=False) as (gradient, _):
        gradient()
        expected, *least = counted(gradient)
    for spare in (0, 2**17, 2**20, 2**30):
        with passes(model, monkeypatch, spare) as (gradient, report):
            assert torch.equal(gradient(), expected)
            found, *cost = counted(gradient)
        assert torch.equal(found, expected)
        work.append(cost)
        said += report.engaged["selective recompute"]
    assert work == sorted(work, reverse=True) and work[0] > work[-1] == least
    assert any(calls == least[0] and flops > least[1] for calls, flops in work), "attention is kept first"
    assert all(words in said for words in ("everything", "products' outputs", "attention's outputs", "whole")), said


def test_each_bucket_has_its_own_plan(monkeypatch):
    with passes(open_model("tiny-anima"), monkeypatch, 0) as (gradient, report):
        for side in (SIDE, SIDE, 32):
            gradient(side)
    large, small = report.engaged["selective recompute"].split("; ")
    assert large.endswith("on 128x128, 6 are recomputed whole") and "on 32x32" in small and "whole" not in small


def test_offloaded_blocks_are_always_recomputed_but_skip_their_products(monkeypatch):
    with passes(accelerated(open_model("tiny-anima"), offload_blocks=3), monkeypatch, 2**30) as (gradient, report):
        (expected, *whole), (found, *kept) = counted(gradient), counted(gradient)
    assert torch.equal(found, expected) and kept[0] < whole[0] and kept[1] < 0.8 * whole[1]
    assert "6 keep attention's and the products' outputs" in report.engaged["selective recompute"]


def test_a_level_is_filled_from_the_last_block_before_the_next_begins():
    costs = {Keep.ATTENTION: Counter(a=1, b=1, c=1), Keep.PRODUCTS: Counter(a=4, b=4, c=4)}
    assert list(fill("abc", costs, 2).values()) == [Keep.INPUTS, Keep.ATTENTION, Keep.ATTENTION]
    assert list(fill("abc", costs, 10).values()) == [Keep.ATTENTION, Keep.ATTENTION, Keep.PRODUCTS]


def test_a_block_that_runs_differently_the_second_time_is_not_given_a_wrong_output():
    x, weight, calls = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8), itertools.count()

    def block(x):
        if not next(calls):
            weight @ weight
        return (x @ weight).sin()

    outputs = KeptOutputs(Keep.PRODUCTS)
    result = checkpoint(block, x, use_reentrant=False, context_fn=lambda: (outputs.recording(), outputs.replaying()))
    with pytest.raises(DivergedError):
        result.sum().backward()


@pytest.fixture
def backend(monkeypatch):
    """Traces forward and backward as the compiler does, and runs the graphs as they are."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    state = {"graphs": 0, "backward fails": False}

    def forward(graph, inputs):
        state["graphs"] += 1
        return make_boxed_func(graph)

    def backward(graph, inputs):
        if state["backward fails"]:
            raise RuntimeError("no kernel image")
        return make_boxed_func(graph)

    traced = aot_autograd(fw_compiler=forward, bw_compiler=backward)
    monkeypatch.setattr(compiler, "_compile", lambda call, *_: torch.compile(call, backend=traced))
    torch.compiler.reset()
    yield state
    torch.compiler.reset()


def timed_as(monkeypatch, *seconds):
    figures = iter(seconds)
    monkeypatch.setattr(timing, "seconds", lambda work, device: (work(), next(figures))[1])


@pytest.fixture
def roomy(kiln, monkeypatch):
    """With every block's outputs kept."""
    monkeypatch.setattr(memory, "budget", lambda *_: 2**30)
    return replace(kiln, model=accelerated(kiln.model, offload_blocks=1))


@pytest.mark.parametrize("wins", [True, False])
def test_a_run_keeps_the_faster_path_and_resumes_with_it(roomy, monkeypatch, wins):
    timed_as(monkeypatch, 2.0, 1.0 if wins else 3.0)  # Timing again would find no figure left.
    begun, resumed = (roomy.train(steps=steps, gradient_checkpointing=True) for steps in (2, 4))
    assert resumed.of("choices", "paths") == [{"kept outputs": wins}]
    assert "with it and 2 s without" in (begun.report.engaged if wins else begun.report.not_engaged)["kept outputs"]
    assert ("products' outputs" in resumed.report.engaged["selective recompute"]) == wins
    timed_as(monkeypatch, 1.0, 1.0)
    monkeypatch.setattr(torch, "__version__", "99")
    assert len(roomy.train(steps=5, gradient_checkpointing=True).of("choices")) == 2


def test_running_out_of_memory_keeps_less_and_loses_no_step(roomy, kiln, monkeypatch):
    timed_as(monkeypatch, 1.0, 1.0, 1.0, 1.0)
    expected = roomy.train("spared", gradient_checkpointing=True, accumulation=2)
    error, calls, last = FamilyNetwork.prediction_error, itertools.count(), 5

    def failing(*args):
        result = error(*args)
        if torch.is_grad_enabled() and 3 <= next(calls) <= last:  # From the second batch of a step on.
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(FamilyNetwork, "prediction_error", failing)
    found = roomy.train(gradient_checkpointing=True, accumulation=2)
    assert found.distance(expected) == 0 and "6 are recomputed whole" in found.report.engaged["selective recompute"]
    assert any("ran out of memory" in note for note in found.report.notes)
    timed_as(monkeypatch, 1.0, 1.0)
    calls, last = itertools.count(), 99
    with pytest.raises(torch.OutOfMemoryError):
        roomy.train("hopeless", gradient_checkpointing=True)


def test_compiled_blocks_keep_outputs_too_and_serve_every_bucket(backend, monkeypatch):
    model = accelerated(open_model("tiny-anima"), offload_blocks=1)
    with passes(model, monkeypatch, None) as (gradient, _):
        expected = gradient()
    with passes(model, monkeypatch, 2**30, compile_blocks=True) as (gradient, report):
        whole, graphs, kept = gradient(), backend["graphs"], gradient()
        gradient(96)
    assert torch.equal(kept, whole) and torch.allclose(kept, expected, rtol=1e-3, atol=1e-7)
    assert 0 < graphs == backend["graphs"] <= 2 and "products' outputs" in report.engaged["selective recompute"]


def test_a_backward_pass_that_cannot_be_compiled_runs_eagerly(kiln, backend):
    backend["backward fails"] = True
    found = kiln.train(compile_blocks=True, gradient_checkpointing=True, blocks="5")
    assert "no kernel image" in found.report.not_engaged["compile"] and "compile" not in found.report.engaged
    assert found.distance(kiln.train("eager", blocks="5")) == 0 and not found.of("choices")
