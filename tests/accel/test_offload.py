"""The order of offload's copies, and the RAM that they come from."""

from contextlib import suppress

import pytest
import torch
from accelerated import accelerated, sampled
from kit import CPU, adapter_for
from torch import nn

from framekiln.core import host
from framekiln.core.accel import offload, pinning
from framekiln.core.families.opening import open_model
from framekiln.core.host import Host, hosted
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings

CUDA = torch.device("cuda", 0)
WIDTH = 1536
"""A weight of 9 MiB, which PyTorch's own pinning would round up to 16."""


@pytest.fixture
def order(monkeypatch):
    """Copies as they are sent, and blocks as they have received theirs."""
    events, prefetcher = [], offload._BlockPrefetcher
    send, receive = prefetcher._send, prefetcher._receive

    def received(self, place):
        copies = receive(self, place)
        events.append(f"run {place}")
        return copies

    monkeypatch.setattr(prefetcher, "_send", lambda self, *args: events.append(f"send {args[0]}") or send(self, *args))
    monkeypatch.setattr(prefetcher, "_receive", received)
    return events


def test_offloaded_blocks_are_spread_evenly():
    assert [offload.spread(6, count) for count in (0, 1, 3, 9)] == [[], [5], [1, 3, 5], list(range(6))]


def test_training_sends_each_block_ahead_in_both_directions_and_keeps_it_at_the_turns(order):
    model = accelerated(open_model("tiny-anima"), offload_blocks=3)
    with model.use(["text_encoder"], CPU) as loaded:
        text = model.family.encode_text(loaded, "a red circle")
    latents = torch.randn(1, *model.family.latent_shape(model.spec("vae"), 1, 32, 32))
    adapter = adapter_for(model, TrainSettings(rank=2))
    with FamilyTrainable(model, CPU).load(adapter, TrainSettings(), silent, Report()) as network:
        for _ in range(2):
            network.denoiser(latents, torch.ones(1), network.denoiser.prepare([text])).sum().backward()
    step = ["run 0", "send 1", "run 1", "send 2", "run 2", "run 2", "send 1", "run 1", "send 0", "run 0"]
    assert order == ["send 0", *step, *step]


def test_sampling_sends_the_first_block_during_the_last(order):
    sampled(accelerated(open_model("tiny-anima"), offload_blocks=2), steps=2, cfg=1)
    assert order == ["send 0", *["run 0", "send 1", "run 1", "send 0"] * 2]


@pytest.mark.parametrize(("system", "release"), [("Windows", "11"), ("Linux", "6.6.87.2-microsoft-standard-WSL2")])
def test_windows_pins_two_fifths_of_its_ram(monkeypatch, system, release):
    monkeypatch.setattr(host.platform, "system", lambda: system)
    monkeypatch.setattr(host.platform, "release", lambda: release)
    total = host.psutil.virtual_memory().total
    assert Host().pinnable(total) == int(0.4 * total) and Host().pinnable(100) == 100


class Capped(Host):
    def pinnable(self, wanted):
        return int(2.5 * 4 * WIDTH**2)


def layers(count=4):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count))).requires_grad_(False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("policy", "count", "said"),
    [
        (Host(), 4, None),
        (Capped(), 2, "for 2 of 4 blocks, as pinning is capped"),
        (Host(pins=False), 0, None),
        (Host(overlaps=False), 4, None),
    ],
)
def test_blocks_are_pinned_in_place_up_to_the_cap_and_only_for_the_while(policy, count, said):
    net, report, x = layers(), Report(), torch.randn(64, WIDTH, device=CUDA)
    addresses = [layer.weight.data_ptr() for layer in net]
    expected = x
    for layer in net:
        expected = nn.functional.linear(expected, layer.weight.to(CUDA), layer.bias.to(CUDA))
    with suppress(KeyboardInterrupt), hosted(policy), offload.offloaded(list(net), CUDA, report):
        assert [all(each.is_pinned() for each in layer.parameters()) for layer in net] == [n < count for n in range(4)]
        assert [layer.weight.data_ptr() for layer in net] == addresses
        results = [net(x) for _ in range(5)]
        raise KeyboardInterrupt
    assert all(torch.equal(result, expected) for result in results)
    assert not any(each.is_pinned() or each.is_cuda for each in net.parameters())
    assert said in report.not_engaged["pinned offload"] if said else not report.not_engaged


@pytest.mark.gpu
@pytest.mark.real_kernels
def test_a_refusal_to_pin_is_reported_and_leaves_no_error_behind():
    net, report = layers(2), Report()
    taken = net[1].weight
    assert int(torch.cuda.cudart().cudaHostRegister(taken.data_ptr(), taken.nbytes, 1)) == 0
    try:
        with offload.offloaded(list(net), CUDA, report):
            assert net(torch.ones(8, WIDTH, device=CUDA)).isfinite().all()
    finally:
        pinning._unregister(taken)
    assert "for 1 of 2 blocks, as no more RAM could be pinned" in report.not_engaged["pinned offload"]


def forward_and_backward(net, x):
    for layer in net:
        x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    x.sum().backward()


def test_offload_never_makes_the_host_wait(card):
    net, x = layers(), torch.ones(8, WIDTH, device=CUDA, requires_grad=True)
    with offload.offloaded(list(net), CUDA, Report(), training=True):
        forward_and_backward(net, x)
        with card.counting() as counts:
            forward_and_backward(net, x)
    assert (counts.syncs, counts.down, counts.up) == (0, 0, 6 * 4 * (WIDTH**2 + WIDTH))


@pytest.mark.gpu
@pytest.mark.real_kernels
def test_nor_on_a_real_card_where_the_gradients_are_those_without_it():
    net = layers(6)
    x, twin = (torch.ones(4096, WIDTH, device=CUDA, requires_grad=True) for _ in range(2))
    with offload.offloaded(list(net), CUDA, Report(), training=True):
        forward_and_backward(net, x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(9):
                forward_and_backward(net, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for _ in range(10):
        forward_and_backward(net.to(CUDA), twin)
    assert torch.equal(x.grad, twin.grad)
