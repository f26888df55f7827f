"""Networks stay on the card while there is room, and give way in the right order."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accelerated import accelerated, error, sampled
from goldens import Golden
from kit import CPU, adapter_for

from framekiln.core.accel import residency
from framekiln.core.families.opening import open_model
from framekiln.core.host import Host, hosted
from framekiln.core.model import memory
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.weights.header import Stored
from framekiln.core.weights.spec import NetworkSpec

CUDA = torch.device("cuda", 0)
QUICK = {"steps": 1, "cfg": 1, "width": 32, "height": 32}


@pytest.fixture
def model():
    if torch.cuda.is_available():
        residency.evict(CUDA)
    return open_model("tiny-anima")


@pytest.fixture
def reads(monkeypatch):
    """The keys of the tensors that networks are loaded with."""
    keys, real = [], NetworkSpec.read
    monkeypatch.setattr(NetworkSpec, "read", lambda spec, key: keys.append(key) or real(spec, key))
    return keys


def resident(model, role):
    return model.components[role]._resident


def load(model, *roles):
    for role in roles:
        with memory.with_room(model, role, 0, CUDA).use([role], CUDA):
            pass


def short_of(monkeypatch, lacking):
    """From now on the card is so many bytes short of a gigabyte, until our networks leave it."""
    held = residency.idle_bytes(CUDA)
    monkeypatch.setattr(residency, "unused_bytes", lambda _: memory.GB - lacking + held - residency.idle_bytes(CUDA))


@pytest.mark.oracle
def test_every_byte_of_a_fused_projection_is_read_once(tmp_path, monkeypatch):
    spec = open_model(Golden.read("hv15_dit").write(tmp_path / "dit.safetensors")).spec("dit")
    fused = [key for key in spec.stored_dtypes if spec.naming(key).parts > 1]
    whole = {key: spec.checkpoint.read(spec.naming(key).key) for key in fused}
    sizes, real = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda stored: sizes.append(stored.nbytes) or real(stored))
    assert fused and all(torch.equal(spec.read(key).values, spec.naming(key).rows(whole[key])) for key in fused)
    assert 3 * sum(sizes) == sum(tensor.nbytes for tensor in whole.values())


@pytest.mark.gpu
def test_a_second_prompt_finds_every_weight_in_place(model, reads):
    first = sampled(model, CUDA, **QUICK)
    weights = [weight for role in model.components for weight in resident(model, role).net.parameters()]
    reads.clear()
    second = sampled(model, CUDA, **QUICK)
    again = [weight for role in model.components for weight in resident(model, role).net.parameters()]
    assert all(weight.is_cuda and weight is same for weight, same in zip(weights, again, strict=True))
    assert not reads and torch.equal(first.pixels, second.pixels) and "RAM" in second.report.engaged


@pytest.mark.gpu
def test_idle_networks_count_as_free_and_are_freed_with_their_model():
    model = open_model("tiny-anima")
    gc.collect()
    before, idle = torch.cuda.memory_allocated(), residency.idle_bytes(CUDA)
    load(model, "dit")
    held = resident(model, "dit").on_device
    assert residency.idle_bytes(CUDA) - idle == held > 0
    free = model.placement(CUDA).hardware.free_bytes
    assert free - residency.unused_bytes(CUDA) == idle + held
    del model
    assert residency.idle_bytes(CUDA) == idle and torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_the_text_encoder_gives_way_first_then_the_host_then_as_little_as_will_do(model, monkeypatch, reads):
    asked = []

    class Crowded(Host):
        def free(self, device, wanted):
            asked.append((resident(model, "text_encoder").on_device, resident(model, "dit").in_ram))

    expected = sampled(model, CUDA, **QUICK).pixels
    load(model, "dit", "adapter", "vae", "text_encoder")
    dit, text = resident(model, "dit"), resident(model, "text_encoder")
    size = dit.on_device
    with monkeypatch.context() as patch, hosted(Crowded()):
        short_of(patch, text.on_device + size // 4)
        residency.make_room(CUDA, memory.GB)
    assert asked == [(0, 0)] and size // 4 <= dit.in_ram < size // 2 and not resident(model, "vae").in_ram
    reads.clear()
    assert torch.equal(sampled(replace(model, prompts={}), CUDA, **QUICK).pixels, expected) and not reads


@pytest.mark.gpu
@pytest.mark.parametrize("ram_for_both", [True, False])
def test_short_of_ram_the_text_encoder_is_dropped_before_the_dit(model, monkeypatch, ram_for_both):
    load(model, "dit", "text_encoder")
    sizes = [resident(model, role).on_device for role in ("dit", "text_encoder")]
    total = residency._SPARE_RAM + (sum(sizes) if ram_for_both else max(sizes))

    def virtual_memory():
        return SimpleNamespace(total=total, available=total - sum(each.in_ram for each in residency._residents))

    for other in set(residency._residents) - {resident(model, "dit"), resident(model, "text_encoder")}:
        other.drop()
    monkeypatch.setattr(residency.psutil, "virtual_memory", virtual_memory)
    monkeypatch.setattr(residency, "_TRIFLE", 0)
    residency.evict(CUDA)
    assert resident(model, "dit").in_ram == sizes[0] and model.components["text_encoder"].loaded == ram_for_both


@pytest.mark.gpu
def test_offloaded_blocks_are_quantized_on_the_card_and_the_others_never_wait_in_ram(model, monkeypatch):
    from framekiln.core.accel import quantize

    devices, real = set(), quantize.encoded
    monkeypatch.setattr(quantize, "encoded", lambda stored, *a: devices.add(stored.values.device) or real(stored, *a))
    converter = accelerated(model, quantize="int8").placement(CUDA).quantization("dit", model.components["dit"])
    net = model.spec("dit").load(converter.dtype, CUDA, silent, converter, ["transformer_blocks.1"])
    tensors = dict((*net.named_parameters(), *net.named_buffers()))
    assert all(tensor.is_cuda != key.startswith("transformer_blocks.1.") for key, tensor in tensors.items())
    assert devices == {CUDA} and tensors["transformer_blocks.1.attn1.to_q.weight"].dtype == torch.int8


@pytest.mark.gpu
def test_16_bit_weights_stay_so_under_32_bit_arithmetic():
    model = open_model("tiny-anima", precision="fp32")
    load(model, "dit")
    counted = model.placement(CUDA).sizes("dit", model.components["dit"]).total
    assert resident(model, "dit").on_device == pytest.approx(counted, rel=0.01)
    assert counted < 0.7 * model.placement(CPU).sizes("dit", model.components["dit"]).total
    assert error(sampled(model, CUDA, **QUICK).latent, sampled(replace(model, prompts={}), **QUICK).latent) < 1e-3


@pytest.mark.gpu
def test_a_preview_borrows_the_dits_room_and_gives_all_of_it_back(model, monkeypatch):
    request = Request("a red circle", **QUICK).filled(model.defaults)
    workload = memory.Workload(1, 32, 32, trained_values=1, previews=(memory.Workload(1, 32, 32, vae_tile=0),))
    trainable, _ = FamilyTrainable(model, CUDA).fitted(workload, Report())
    encoded, lent, real = trainable.encode_preview(request, silent), [], residency.Resident.take_back
    monkeypatch.setattr(residency.Resident, "take_back", lambda each: lent.append(each.in_ram) or real(each))
    with trainable.load(adapter_for(model, TrainSettings(rank=2), CUDA), TrainSettings(), silent, Report()) as network:
        with torch.no_grad():
            expected = network.preview(request, encoded, silent).pixels
            assert not any(lent) and not residency.idle_bytes(CUDA)
            dit = resident(model, "dit")
            needed = trainable.model.accel.room["vae"]
            monkeypatch.setattr(residency, "unused_bytes", lambda _: needed - 1000 + dit.in_ram)
            assert torch.equal(network.preview(request, encoded, silent).pixels, expected)
        assert max(lent) >= 1000 and not dit.in_ram and not residency.idle_bytes(CUDA)


@pytest.mark.gpu
def test_what_the_host_asks_is_done(model):
    expected = sampled(model, CUDA, **QUICK).pixels
    with hosted(Host(keeps=False, offloads_text=True, offloads_all=True, obeyed={"--novram": "so"})):
        result = sampled(replace(model, prompts={}), CUDA, **QUICK)
    depth = len(model.blocks("dit"))
    assert result.report.engaged["dit offload"].startswith(f"{depth} of {depth}") and not residency.idle_bytes(CUDA)
    assert {"--novram", "text_encoder offload"} <= set(result.report.engaged) and torch.equal(result.pixels, expected)
    with hosted(Host(vae_on_cpu=True)):
        assert error(sampled(model, CUDA, **QUICK).pixels, expected) < 0.05
    assert resident(model, "vae").device == CPU and resident(model, "dit").on_device
    with hosted(Host(prefers_disk=True)):
        residency.evict(CUDA)
    assert not model.components["dit"].loaded


def test_reserved_memory_comes_off_the_budget(model):
    model = accelerated(model, memory="12GB")
    with hosted(Host(reserved=2 * memory.GB)):
        assert memory.budget(model, CPU) == 9 * memory.GB
    assert memory.budget(model, CPU) == 11 * memory.GB
