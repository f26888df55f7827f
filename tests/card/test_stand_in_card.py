"""The stand-in card's own counts, against what arithmetic says they must be."""

import threading
from contextlib import nullcontext

import psutil
import pytest
import torch
from stand_in_card import CUDA, GIB, at_full_size, sparse_file
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from framekiln.core.weights.checkpoint import Checkpoint

MIB = 2**20


@pytest.fixture(params=["with values", "at full size"])
def either(request, card):
    with at_full_size(card) if request.param == "at full size" else nullcontext():
        yield card


def ones(*shape, dtype=torch.float32, **options):
    return torch.ones(*shape, dtype=dtype, device=CUDA, **options)


def test_memory_is_held_by_storages_and_given_back(either):
    before = either.used
    with either.counting() as counts:
        x = ones(MIB // 4)
        view = (x + 1)[:10]
        del x
        assert either.used - before == MIB == torch.cuda.memory_allocated() - before
        del view
    assert (counts.peak - before, either.used) == (2 * MIB, before)


def test_a_full_card_refuses_more_and_goes_on(card):
    card.gib, card.taken_gib = 8 + card.used / GIB, 1
    with at_full_size(card):
        held = ones(6 * GIB, dtype=torch.uint8)
        assert torch.cuda.mem_get_info()[0] == GIB
        with pytest.raises(torch.OutOfMemoryError):
            ones(GIB + 1, dtype=torch.uint8)
        del held
        ones(7 * GIB, dtype=torch.uint8)
        torch.cuda.set_per_process_memory_fraction(0.5)
        with pytest.raises(torch.OutOfMemoryError):
            ones(5 * GIB, dtype=torch.uint8)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([torch.ones(4), x]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.randn(4, device=CUDA, generator=torch.Generator()),
    ],
)
def test_devices_do_not_mix(either, mixed):
    assert (ones(4) * torch.tensor(2.0)).tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="device"):
        mixed(ones(4))


@pytest.mark.parametrize(
    ("syncs", "work"),
    [
        (1, lambda x: x.sum().item()),
        (1, lambda x: x.tolist()),
        (1, lambda x: bool(x.any())),
        (1, lambda x: x.cpu()),
        (1, lambda x: x.nonzero()),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x[[0, 2]]),
        (1, lambda x: torch.equal(x, x)),
        (1, lambda x: torch.tensor([1.0], device=CUDA)),
        (1, lambda x: torch.ones(4).to(CUDA)),
        (1, lambda x: torch.empty(4).copy_(x, non_blocking=True)),
        (1, lambda x: torch.cuda.synchronize()),
        (1, lambda x: torch.cuda.current_stream().synchronize()),
        (1, lambda x: torch.cuda.current_stream().record_event().synchronize()),
        (0, lambda x: torch.ones(4).pin_memory().to(CUDA, non_blocking=True)),
        (0, lambda x: x.to("cpu", non_blocking=True)),
        (0, lambda x: x.__setitem__(x > 0, 2)),
        (0, lambda x: torch.where(x > 0, x, 0)[x.long()]),
    ],
)
def test_syncs(card, syncs, work):
    x = ones(4)
    with card.counting() as counts:
        work(x)
    assert counts.syncs == syncs and all(site.startswith(__file__) for site in counts.sync_sites)


def test_transfers_are_counted_in_every_thread(either):
    with either.counting() as counts:
        (thread := threading.Thread(target=lambda: torch.ones(MIB // 4).to(CUDA)[: MIB // 8].cpu())).start()
        thread.join()
    assert (counts.up, counts.down, counts.traffic) == (MIB, MIB // 2, 0)


def test_traffic_launches_and_flops_of_a_layer(either):
    x, weight, bias = ones(100, 200, requires_grad=True), ones(300, 200), ones(300)
    gradient = ones(100, 300)
    for _ in range(2):  # The second time from what the card remembers.
        with either.counting() as forward:
            y = functional.linear(x, weight, bias).relu()
        assert forward.kernels == {"addmm": 1, "relu": 1} and forward.flops == 2 * 100 * 200 * 300
        assert forward.traffic == 4 * (100 * 200 + 300 * 200 + 300 + 3 * 100 * 300)
    with either.counting() as backward:
        torch.autograd.grad(y, x, gradient)
    assert (backward.launches, backward.flops, backward.attention_flops) == (2, forward.flops, 0)


def test_flops_of_a_convolution_and_an_int8_product(either):
    with either.counting() as counts:
        functional.conv3d(ones(1, 4, 5, 30, 30), ones(6, 4, 3, 3, 3))
        torch._int_mm(ones(320, 64, dtype=torch.int8), ones(64, 8, dtype=torch.int8))
    assert counts.flops == 2 * (6 * 3 * 28 * 28) * (4 * 27) + 2 * 320 * 64 * 8


@pytest.mark.parametrize(
    ("settings", "dtype", "kernel"),
    [
        ({}, torch.bfloat16, "flash"),
        ({}, torch.float32, "efficient"),
        ({"flash": False}, torch.bfloat16, "efficient"),
        ({"capability": (7, 5)}, torch.float16, "efficient"),
    ],
)
def test_attention_takes_the_kernel_that_the_card_has(either, settings, dtype, kernel):
    vars(either).update(settings)
    query, key = ones(1, 2, 80, 64, dtype=dtype, requires_grad=True), ones(1, 2, 50, 64, dtype=dtype)
    with either.counting() as counts:
        functional.scaled_dot_product_attention(query, key, key).sum().backward()
    name = f"_scaled_dot_product_{kernel}_attention"
    assert counts.kernels[name] == counts.kernels[f"{name}_backward"] == 1
    # Two products forward. Backward has four, and computes the scores again.
    assert counts.flops == counts.attention_flops == (2 + 5) * 2 * 2 * 80 * 50 * 64


def test_gradients_equal_the_cpus_under_checkpoints_functions_and_a_mode(card):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, gradient: 2 * gradient)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    def block(x, gain):
        x = Doubled.apply(functional.rms_norm(x, [8], gain))
        mask = torch.arange(5, device=x.device) != 2
        return functional.scaled_dot_product_attention(x, x.sin(), x[..., :4], mask[None]).softmax(-1)

    def gradients(device):
        leaves = [leaf.to(device).requires_grad_() for leaf in (x.clone(), gain.clone())]
        with Watching():
            loss = checkpoint(block, *leaves, use_reentrant=False).square().sum()
            return [gradient.cpu() for gradient in torch.autograd.grad(loss, leaves)]

    x, gain, seen = torch.randn(2, 3, 5, 8), torch.randn(8), set()
    torch.testing.assert_close(gradients(CUDA), gradients("cpu"))
    assert {"_scaled_dot_product_efficient_attention_backward", "_fused_rms_norm"} <= seen


def test_pinning_rounds_up_is_kept_and_has_a_limit(card):
    torch.accelerator.empty_host_cache()
    before, runtime = card.ram.pinned, torch.cuda.cudart()
    assert torch.ones(3 * MIB, dtype=torch.uint8).pin_memory()[5:].is_pinned()
    assert card.ram.pinned - before == 4 * MIB
    torch.accelerator.empty_host_cache()
    card.ram.pinned_limit = before + 3 * MIB
    x = torch.ones(3 * MIB, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="out of memory"):
        x.pin_memory()
    assert runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 0) == 0 and x.is_pinned()
    assert card.ram.pinned - before == 3 * MIB
    assert runtime.cudaHostUnregister(x.data_ptr()) == 0 and not x.is_pinned() and card.ram.pinned == before


def test_full_size_counts_ram_and_reads_without_using_them(card, tmp_path):
    file = sparse_file(tmp_path / "large.safetensors", [("weight", torch.bfloat16, (GIB, 2))])
    card.ram_gib, resident = 32, psutil.Process().memory_info().rss
    with at_full_size(card):
        before, available = card.ram.used, psutil.virtual_memory().available
        with card.counting() as counts:
            weight = Checkpoint.open(file).read("weight")
            assert available - psutil.virtual_memory().available == 4 * GIB
            weight.clone()
            weight.to(CUDA)
    assert (counts.read, counts.up) == (4 * GIB, 4 * GIB) and counts.ram_peak - before == 8 * GIB
    assert psutil.Process().memory_info().rss - resident < GIB / 4


def test_at_full_size_small_tensors_keep_their_values(card):
    with at_full_size(card):
        mask, text = torch.arange(512).to(CUDA) < 77, ones(512, 4096)
        assert text[: mask.sum()].shape == text[mask].shape == (77, 4096)
        assert not text.isnan().any() and (text - text).norm() == 0


@pytest.mark.gpu
def test_a_complex_product_has_its_gradient():
    x = torch.tensor([1 + 2j], device=CUDA, requires_grad=True)
    (x * torch.tensor([3 + 4j], device=CUDA)).real.sum().backward()
    assert x.grad.cpu().tolist() == [3 - 4j]
