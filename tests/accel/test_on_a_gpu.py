"""Every accelerator on a card, against the CPU or against the plain path on that card."""

import importlib.util
from dataclasses import replace
from functools import cache

import pytest
import stand_in_card
import torch
from accelerated import accelerated, error, lora_gradients, sampled

from framekiln.core.accel import residency
from framekiln.core.families.opening import open_model
from framekiln.core.model import memory
from framekiln.core.report import Report
from framekiln.core.settings.accel import StepCacheSettings

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
BF16_ERROR = 0.1
"""Of a latent after four guided steps. On a CPU, bf16 is off by about half of this."""
BRIEF = {"width": 32, "height": 32, "steps": 2} if stand_in_card.installed() else {}
"""The stand-in computes on the CPU, and has no races that more steps could bring out."""


@pytest.fixture(params=["tiny-anima", "tiny-hunyuan15"])
def model(request):
    return open_model(request.param)


@cache
def plain(name):
    """Pixels and gradients without accelerators."""
    model = open_model(name)
    return sampled(model, CUDA, batch=4, **BRIEF).pixels, lora_gradients(model, CUDA)


def needs(capability):
    if torch.cuda.get_device_capability(CUDA) < capability:
        pytest.skip(f"needs compute capability {capability}")


def test_the_gpu_agrees_with_the_cpu_and_keeps_only_weights_that_can_be_evicted(model):
    sampled(model, CUDA, steps=1)  # Libraries keep a workspace from their first call on.
    residency.evict(CUDA)
    before = torch.cuda.memory_allocated()
    latent = sampled(model, CUDA).latent
    assert torch.cuda.memory_allocated() - before >= residency.idle_bytes(CUDA) > 0
    residency.evict(CUDA)
    assert (torch.cuda.memory_allocated(), residency.idle_bytes(CUDA)) == (before, 0)
    assert error(latent, sampled(model).latent) < BF16_ERROR


@pytest.mark.parametrize("scheme", ["auto", "int8", "fp8_storage", "fp8_compute", "int4"])
def test_quantization(model, scheme):
    needs((8, 9) if scheme == "fp8_compute" else (0, 0))
    if stand_in_card.installed() and model.family.video and scheme != "auto":
        pytest.skip("for time, the stand-in card runs this scheme on one family")
    quantized = accelerated(model, quantize=scheme, quantize_text_encoder=scheme, quantize_vae="int8")
    result = sampled(quantized, CUDA, batch=4, **BRIEF)
    pixels, gradients = plain(model.name)
    assert "dit quantization" in result.report.engaged and error(result.pixels, pixels) < 0.2
    assert torch.cosine_similarity(lora_gradients(quantized, CUDA), gradients, dim=0) > 0.7


@pytest.mark.parametrize("backend", ["cudnn", "flash", pytest.param("sage", marks=pytest.mark.real_kernels)])
def test_attention_backends(model, backend):
    needs((8, 0))
    if backend == "sage" and not importlib.util.find_spec("sageattention"):
        pytest.skip("sageattention is not installed")
    result = sampled(accelerated(model, attention=backend), CUDA, **BRIEF)
    assert result.report.engaged["attention on cuda:0"].startswith(backend), result.describe()
    assert error(result.latent, sampled(accelerated(model, attention="sdpa"), CUDA, **BRIEF).latent) < BF16_ERROR
    if backend != "sage":
        assert error(lora_gradients(accelerated(model, attention=backend), CUDA), plain(model.name)[1]) < 0.1


def test_offload_keeps_pinned_weights_in_ram_and_changes_nothing(model):
    waiting = accelerated(model, offload_blocks=99, offload_text_encoder=True)
    with waiting.use(["dit"], CUDA) as loaded:
        dit = loaded.nets["dit"]
        assert (
            all(parameter.is_pinned() for parameter in dit.transformer_blocks.parameters())
            and dit.proj_out.weight.is_cuda
        )
    assert not any(parameter.is_pinned() for parameter in dit.parameters())
    request = {"steps": 20} | BRIEF
    latents = (sampled(each, CUDA, **request).latent for each in (waiting, replace(model, prompts={})))
    assert torch.equal(*latents)
    assert error(lora_gradients(waiting, CUDA), plain(model.name)[1]) < 1e-2  # Attention's backward adds in any order.


@pytest.mark.real_kernels
@pytest.mark.parametrize("settings", [{"tier": "compile"}, {"tier": "max"}, {"tier": "compile", "quantize": "int8"}])
def test_compile(model, settings):
    eager, report = accelerated(model, **settings | {"tier": "eager"}), Report()
    result = sampled(accelerated(model, **settings), CUDA)
    assert "compile" in result.report.engaged and error(result.latent, sampled(eager, CUDA).latent) < BF16_ERROR
    assert error(lora_gradients(accelerated(model, **settings), CUDA, report), lora_gradients(eager, CUDA)) < 0.1
    assert "compile" in report.engaged


@pytest.mark.parametrize("method", [None, "magcache", "forecast"])
def test_cfg_parallel(model, tmp_path, method):
    if torch.cuda.device_count() < 2 or torch.cuda.get_device_name(0) != torch.cuda.get_device_name(1):
        pytest.skip("needs two equal GPUs")
    model = replace(model, step_cache=method and StepCacheSettings(method))
    sampled(model, CUDA, tmp_path, steps=20)
    result = sampled(accelerated(model, cfg_parallel="auto"), CUDA, tmp_path, steps=20)
    assert "CFG parallel" in result.report.engaged and torch.equal(
        result.latent, sampled(model, CUDA, tmp_path, steps=20).latent
    )


@pytest.mark.real_kernels
def test_the_estimate(model):
    workload = memory.Workload(
        model.defaults.frames, 1024, 1024, batch=16, branches=2, vae_tile=model.defaults.vae_tile
    )
    residency.evict(CUDA)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sampled(model, CUDA, width=1024, height=1024, batch=16, steps=2)
    assert memory.estimate(model, workload, CUDA).peak == pytest.approx(
        torch.cuda.max_memory_allocated() - before, rel=0.2
    )
