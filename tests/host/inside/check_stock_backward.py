"""The backward pass under the host's ways of handing out weights, and the self-check under planted faults."""

import itertools
import weakref

import pytest
import torch
from stock_cases import UNET, WAN, Case, distance, family, state

# isort: split
import comfy.ldm.modules.attention
import comfy.ldm.wan.model
import comfy.model_management
import comfy.ops
import comfy.sd
from pack.core.errors import KilnError
from pack.core.report import Report
from torch.profiler import ProfilerActivity, profile


def refused(case, layer, cause):
    """Before step 1, with the MODEL as it was."""
    before = state(case.stock.patcher)
    with pytest.raises(KilnError, match=f"Wan.* failed the gradient self-check at {layer}, so .*{cause}"):
        case.train(steps=2)
    assert state(case.stock.patcher) == before and not list(case.folder.glob("run/*.safetensors"))


def test_the_self_check_catches_an_overwritten_saved_tensor(tmp_path):
    case = Case.of(WAN, tmp_path)

    def overwrite(norm, inputs, output):
        inputs[0].data.mul_(3)  # As a kernel would: no version counter sees it.

    case.stock.net.blocks[1].self_attn.norm_q.register_forward_hook(overwrite)
    assert case.gradient_errors(case.adapter())[1] > 0.1
    refused(case, r"blocks\.1\.self_attn\.norm_q", "was overwritten")


def without_backward(attention):
    return torch.no_grad()(attention)


def test_the_self_check_catches_an_attention_kernel_with_no_backward(tmp_path, monkeypatch):
    case, wan = Case.of(WAN, tmp_path), comfy.ldm.wan.model
    monkeypatch.setattr(wan, "optimized_attention", without_backward(wan.optimized_attention))
    assert case.gradient_errors(case.adapter())[0] > 0.1
    refused(case, r"blocks\.\d\.\w+_attn\.[qkv]", "has no backward")


def test_the_hosts_choice_of_such_a_kernel_gives_way_to_pytorchs(tmp_path, monkeypatch):
    case, attention = Case.of(WAN, tmp_path), comfy.ldm.modules.attention
    sage = attention.wrap_attn(without_backward(attention.attention_basic))
    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", sage)
    assert max(case.gradient_errors(case.adapter())) < 3e-3


class SharedBuffers:
    """As async offload and dynamic VRAM use them. A raw pointer has no version counter."""

    def __init__(self):
        self._buffers = itertools.cycle([torch.empty(1 << 20) for _ in range(2)])

    def holding(self, tensor):
        place = torch.from_numpy(next(self._buffers).numpy())[: tensor.numel()].view(tensor.shape)
        return place.copy_(tensor)


def test_the_self_check_catches_a_reused_weight_buffer(tmp_path):
    case, buffers = Case.of(WAN, tmp_path), SharedBuffers()

    class Streamed(torch.nn.Linear):
        """Another pack's layer, which brings its own offloading."""

        def forward(self, x):
            return torch.nn.functional.linear(x, buffers.holding(self.weight), self.bias)

    for block in case.stock.net.blocks:
        for layer in (block.self_attn.o, block.ffn[0], block.ffn[2]):
            layer.__class__ = Streamed
    assert case.gradient_errors(case.adapter())[1] > 0.1
    refused(case, r"blocks\.\d\.(self_attn\.o|ffn\.\d)", "was overwritten")


def offload(case):
    for layer in case.stock.net.modules():
        if hasattr(layer, "comfy_cast_weights"):
            layer.comfy_cast_weights = True


@pytest.mark.parametrize("spec", [WAN, UNET], ids=["DiT", "UNet"])
def test_the_hosts_own_reused_buffers_change_no_gradient(tmp_path, monkeypatch, spec):
    case, buffers, cast = Case.of(spec, tmp_path), SharedBuffers(), comfy.ops.cast_bias_weight
    adapter, casts = case.adapter(), []
    expected = case.gradient(adapter)

    def into_buffers(layer, *args, **kwargs):
        weight, *others = cast(layer, *args, **kwargs)
        casts.append(type(layer).__name__)
        return buffers.holding(weight), *others

    offload(case)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", into_buffers)
    for checkpointing in (True, False):
        assert distance(case.gradient(adapter, checkpointing), expected) < 1e-5
    assert "Linear" in casts and any("Norm" in kind for kind in casts)
    assert case.train(steps=1).report.engaged["gradient self-check"].startswith("passed")


@pytest.mark.parametrize("spec", [WAN, UNET], ids=["DiT", "UNet"])
def test_autograd_keeps_no_copy_of_an_offloaded_matrix_or_kernel(tmp_path, monkeypatch, spec):
    case, cast, copies = Case.of(spec, tmp_path), comfy.ops.cast_bias_weight, []

    def moved(layer, *args, **kwargs):
        weight, *others = cast(layer, *args, **kwargs)
        return weight.clone(), *others

    def watched(function):
        def call(x, weight, *args, **kwargs):
            if not weight.requires_grad:
                copies.append(weakref.ref(weight.untyped_storage()))
            return function(x, weight, *args, **kwargs)

        return call

    offload(case)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", moved)
    for name in ("linear", "conv2d"):
        monkeypatch.setattr(torch.nn.functional, name, watched(getattr(torch.nn.functional, name)))
    with case.training(case.adapter(), checkpointing=False) as network:
        case.our_error(network)
        copies.clear()
        loss = case.our_error(network)[1]
        assert loss.requires_grad and len(copies) > 20
        assert sum(copy() is not None for copy in copies) <= 1, "the one that was cast last"


def with_users_lora(case, loader):
    lora = case.adapter(up=0.5, seed=7).export()
    with torch.inference_mode():
        return case.on(loader(case.stock.patcher, None, lora, 1.0, 0)[0])


@pytest.mark.parametrize("way", ["merged", "offloaded", "bypass"])
def test_a_lora_that_the_user_applied_is_trained_through(tmp_path, monkeypatch, way):
    base = Case.of(WAN, tmp_path)
    case = with_users_lora(base, getattr(comfy.sd, f"load_{'bypass_' * (way == 'bypass')}lora_for_models"))
    if way == "offloaded":  # The host then patches each weight as it is used.
        monkeypatch.setattr(comfy.model_management, "vram_state", comfy.model_management.VRAMState.NO_VRAM)
        monkeypatch.setattr(comfy.model_management, "is_device_cpu", lambda device: False)
    adapter, (plain, _), (patched, _) = case.adapter(), base.hosts_error(), case.hosts_error()
    assert bool(case.stock.net.blocks[0].ffn[0].weight_function) == (way == "offloaded")
    assert max(case.gradient_errors(adapter)) < 3e-3
    assert distance(case.gradient(adapter), base.gradient(adapter)) > 0.1
    report = case.train(steps=2).report
    assert any("already had LoRAs" in note for note in report.notes)
    assert ("streams" in report.engaged["memory"]) == (way == "offloaded")
    assert torch.equal(case.hosts_error()[0], patched) and torch.equal(base.hosts_error()[0], plain)
    assert case.trainable.identity() != base.trainable.identity()


def peak_bytes(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


LARGE = {
    "Wan": family("WAN21_T2V", dim=192, ffn_dim=768, num_layers=6) | {"latent": [16, 3, 32, 32]},
    "Flux": family("Flux", hidden_size=128, num_heads=8, depth=3, depth_single_blocks=3) | {"latent": [16, 56, 56]},
    "UNet": UNET | {"latent": [4, 32, 32]},
}


@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("name", LARGE)
def test_the_host_is_told_what_a_step_needs(tmp_path, monkeypatch, name, checkpointing):
    case, asked, load = Case.of(LARGE[name], tmp_path), [], comfy.model_management.load_models_gpu

    def noting(models, memory_required):
        asked.append(memory_required)
        load(models, memory_required=memory_required)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", noting)
    monkeypatch.setattr(case.stock.patcher.model, "memory_required", lambda shape: 0)  # The sampler's, as a floor.
    with case.training(case.adapter(), checkpointing) as network:
        case.our_error(network)[1].backward()
        peak = peak_bytes(lambda: case.our_error(network)[1].backward())
    print(name, checkpointing, asked[-1] / peak)
    assert peak < asked[-1] < 2 * peak


class Cancelled(BaseException):
    pass


@pytest.mark.parametrize("stop", [Cancelled, RuntimeError, torch.OutOfMemoryError])
def test_the_model_is_as_before_however_a_run_ends(tmp_path, stop):
    case, calls = Case.of(family("Flux"), tmp_path), itertools.count()

    def fail(*_):
        if torch.is_grad_enabled() and next(calls) == 16:  # Well after the self-check.
            raise stop("planted")

    case.stock.net.double_blocks[1].img_mlp.register_forward_hook(fail)
    sample, before = case.hosts_error()[0], state(case.stock.patcher)
    with pytest.raises((stop, KilnError)):
        case.train(steps=50)
    assert list(tmp_path.glob("run/lora.safetensors"))
    assert state(case.stock.patcher) == before and torch.equal(case.hosts_error()[0], sample)


def test_a_patch_for_sampling_is_left_out_and_named(tmp_path):
    case, report = Case.of(WAN, tmp_path), Report()
    adapter, patcher = case.adapter(), case.stock.patcher.clone()
    patcher.set_model_unet_function_wrapper(lambda apply, call: torch.zeros_like(call["input"]))
    assert torch.equal(case.on(patcher).gradient(adapter), case.gradient(adapter))
    with case.on(patcher).training(adapter, report=report):
        assert any("model_function_wrapper" in name for name in report.not_engaged)
