import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accelerated import accelerated, error, lora_gradients, sampled
from kit import CPU, saved

from framekiln.core.accel import attention, offload, parallel
from framekiln.core.accel import compile as tiers
from framekiln.core.accel.hardware import Hardware
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.model import placement
from framekiln.core.report import Report
from framekiln.core.sample import guidance
from framekiln.core.settings.accel import AccelSettings, StepCacheSettings

GB = 2**30


@pytest.fixture(params=["tiny-anima", "tiny-hunyuan15"])
def model(request):
    return open_model(request.param)


def gpu(index=0, name="RTX 4090", capability=(8, 9), free=20):
    return Hardware(torch.device("cuda", index), name, capability, 24 * GB, free * GB)


def fail(*args, **kwargs):
    raise RuntimeError("injected")


def with_lora(model, tmp_path):
    module, generator = (
        "blocks_0_mlp_layer1" if model.name == "tiny-anima" else "double_blocks_0_img_mlp_0",
        torch.Generator().manual_seed(0),
    )
    lora = {
        f"lora_unet_{module}.lora_{half}.weight": torch.randn(shape, generator=generator) / 4
        for half, shape in (("down", (4, 128)), ("up", (512, 4)))
    }
    return model.with_lora(saved(lora, tmp_path / "lora.safetensors"))


@pytest.fixture
def cuda_like(monkeypatch):
    """Lets a stand-in kernel through the gate on a CPU."""
    monkeypatch.setattr(attention, "unsupported_reason", lambda *args: None)
    return lambda kernel: monkeypatch.setitem(attention.KERNELS, "flash", kernel)


@pytest.fixture
def graphs(monkeypatch):
    """Traces as torch.compile does, but runs the graphs as they are. The list grows with each compilation."""
    seen = []
    torch.compiler.reset()

    def backend(graph, inputs):
        seen.append(graph)
        return graph

    monkeypatch.setattr(tiers, "_compile", lambda function, *_: torch.compile(function, backend=backend))
    yield seen
    torch.compiler.reset()


@pytest.fixture
def two_devices(monkeypatch):
    monkeypatch.setattr(guidance, "other_gpus", lambda first: [Hardware(CPU, free_bytes=8 * GB)])


def test_the_eager_tier_equals_the_reference(model):
    reference, eager = sampled(accelerated(model, tier="off")), sampled(model)
    assert error(eager.latent, reference.latent) < 1e-5
    assert "computed once" in eager.report.engaged and "computed once" not in reference.report.engaged


def test_what_does_not_change_between_steps_is_computed_once_per_generation(model):
    calls = []
    with model.use(model.family.denoiser_roles, CPU) as loaded:
        dit = loaded.nets["dit"]
        parts = (
            [loaded.nets["adapter"], dit.transformer_blocks[2].attn2.to_k]
            if "adapter" in loaded.nets
            else [dit.context_embedder_2, dit.image_embedder]
        )
        for module in (dit.rope, *parts):
            module.register_forward_hook(lambda module, *_: calls.append(module))
        for generation in (1, 2):
            sampled(model)
            assert [calls.count(module) for module in (dit.rope, *parts)] == [
                generation,
                2 * generation,
                2 * generation,
            ]


def test_a_caption_goes_through_animas_adapter_once_in_a_run():
    model, calls = open_model("tiny-anima"), []
    with model.use(["text_encoder", "dit", "adapter"], CPU) as loaded:
        loaded.nets["adapter"].register_forward_hook(lambda *_: calls.append(1))
        red, blue = (model.family.encode_text(loaded, text) for text in ("a red circle", "a blue circle"))
        denoiser = model.family.denoiser(loaded, Report())
        rows = [denoiser.prepare(batch).rows for batch in ([red, blue], [blue, red, red])]
    assert len(calls) == 2 and torch.equal(rows[0], rows[1][:2].flip(0)) and not torch.equal(*rows[0])


@pytest.mark.parametrize("quantize", ["off", "int8"])
@pytest.mark.parametrize("blocks", [1, 2, 99])
def test_offload_changes_neither_samples_nor_gradients(model, blocks, quantize):
    resident = accelerated(model, quantize=quantize)
    waiting = accelerated(model, quantize=quantize, offload_blocks=blocks, offload_text_encoder=True)
    assert torch.equal(sampled(waiting).latent, sampled(replace(resident, prompts={})).latent)
    assert torch.equal(lora_gradients(waiting), gradients := lora_gradients(resident)) and gradients.any()


@pytest.mark.parametrize(
    ("backend", "hardware", "dtype", "training", "why"),
    [
        ("cudnn", gpu(capability=(7, 5)), torch.bfloat16, False, "RTX 30 series"),
        ("flash", Hardware(CPU), torch.bfloat16, False, "NVIDIA card"),
        ("flash", gpu(), torch.float32, False, "needs bf16"),
        ("sage", gpu(), torch.bfloat16, True, "no backward pass"),
        ("cudnn", gpu(), torch.bfloat16, True, None),
    ],
)
def test_backends_are_gated_by_the_device(backend, hardware, dtype, training, why):
    found = attention.unsupported_reason(backend, hardware, dtype, training)
    assert found is None if why is None else why in found


def test_a_backend_runs_only_inside_its_job(model, cuda_like):
    calls, before = [], sampled(model, shift=2).latent
    cuda_like(lambda *inputs: calls.append(1) or attention.sdpa(*inputs))
    result = sampled(accelerated(model, attention="flash"), shift=2)
    assert torch.equal(result.latent, before) and result.report.engaged["attention on cpu"].startswith("flash")
    assert (count := len(calls)) > 8 and torch.equal(sampled(model, shift=2).latent, before) and len(calls) == count


@pytest.mark.parametrize("kernel", [fail, lambda query, key, value: query * torch.nan, lambda query, key, value: query])
def test_a_backend_that_fails_its_trial_falls_back_and_says_so(model, cuda_like, kernel):
    cuda_like(kernel)
    result = sampled(accelerated(model, attention="flash"))
    assert (
        torch.equal(result.latent, sampled(model).latent)
        and "a trial" in result.report.not_engaged["flash attention on cpu"]
    )


def test_sage_is_given_keys_of_its_own(model, cuda_like, monkeypatch):
    """Version 1 centres them in place."""

    def sageattn(query, key, value, tensor_layout):
        key -= key.mean(dim=2, keepdim=True)
        return attention.sdpa(query, key, value)

    expected = sampled(model, batch=2).latent  # First, or diffusers would look for the real package.
    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sageattn))
    result = sampled(accelerated(model, attention="sage"), batch=2)
    assert result.report.engaged["attention on cpu"].startswith("sage")
    assert error(result.latent, expected) < 1e-4


def test_compile_works_with_the_step_cache_and_not_anew_per_prompt_or_size(model, graphs, tmp_path):
    cached = replace(model, step_cache=StepCacheSettings("magcache", budget=7))
    sampled(cached, profiles=tmp_path, steps=10)
    result = sampled(accelerated(cached, tier="compile"), profiles=tmp_path, steps=10)
    assert (
        error(result.latent, sampled(cached, profiles=tmp_path, steps=10).latent) < 1e-5 and result.computed_steps <= 7
    )
    assert "compile" in result.report.engaged and 0 < (compiled := len(graphs)) <= 2
    sampled(
        accelerated(model, tier="compile"), prompt='a far longer prompt, with "lettering"', negative="blue", width=96
    )
    assert len(graphs) == compiled


def test_a_compiled_model_notices_a_lora_coming_and_going(model, graphs, tmp_path):
    for variant in (model, with_lora(model, tmp_path), model):
        assert (
            error(sampled(accelerated(variant, tier="compile", offload_blocks=2)).latent, sampled(variant).latent)
            < 1e-5
        )


def test_compile_trains(model, graphs):
    report = Report()
    assert error(lora_gradients(accelerated(model, tier="compile"), report=report), lora_gradients(model)) < 1e-4
    assert graphs and "compile" in report.engaged


@pytest.mark.slow
def test_the_real_compiler():
    model = open_model("tiny-hunyuan15")
    result = sampled(accelerated(model, tier="compile"))
    assert "compile" in result.report.engaged, result.describe()
    assert error(result.latent, sampled(model).latent) < 1e-4


def test_a_compiler_that_fails_leaves_the_eager_result(model, graphs, monkeypatch):
    monkeypatch.setattr(tiers, "_compile", lambda function, *_: torch.compile(function, backend=fail))
    result = sampled(accelerated(model, tier="compile"))
    assert torch.equal(result.latent, sampled(model).latent)
    assert "compile" not in result.report.engaged and "ran eagerly" in result.report.not_engaged["compile"]


def test_the_max_tier_fuses_projections_where_it_can(model, graphs, tmp_path):
    before, result = sampled(model).latent, sampled(accelerated(model, tier="max"))
    assert "fused QKV" in result.report.engaged and error(result.latent, before) < 1e-5
    assert torch.equal(sampled(model).latent, before)
    assert "fused QKV" in sampled(accelerated(with_lora(model, tmp_path), tier="max"), steps=1).report.not_engaged


@pytest.mark.parametrize(
    ("owner", "name", "calls_allowed", "settings"),
    [
        (offload._BlockPrefetcher, "__init__", 0, {"offload_blocks": 2}),
        (offload, "slots_of", 1, {"offload_blocks": 2}),
        (offload._BlockPrefetcher, "_send", 3, {"offload_blocks": 2}),
        (attention, "_attend", 3, {"attention": "flash", "offload_blocks": 2}),
        (tiers, "_joined", 3, {"tier": "max"}),
        (tiers, "_compile", 1, {"tier": "max", "attention": "flash"}),
        (placement, "applied", 1, {"tier": "max", "attention": "flash"}),
        (placement, "speed_up", 1, {"cfg_parallel": "on"}),
    ],
)
def test_a_fault_at_any_stage_leaves_the_model_as_it_was(
    model, monkeypatch, graphs, cuda_like, two_devices, owner, name, calls_allowed, settings
):
    def state():
        with model.use(["dit"], CPU) as loaded:
            dit = loaded.nets["dit"]
            layers = [
                (type(m), vars(m).get("forward"), vars(m).get("attend"), vars(m).get("fused"), len(m._forward_hooks))
                for m in dit.modules()
            ]
            return layers, {key: value.clone() for key, value in dit.state_dict().items()}

    cuda_like(attention.sdpa)
    before, (layers, weights) = sampled(model).latent, state()
    real, allowed = getattr(owner, name), iter(range(calls_allowed))
    with monkeypatch.context() as patch, pytest.raises((RuntimeError, KilnError), match="injected"):
        patch.setattr(
            owner, name, lambda *args, **kwargs: (fail if next(allowed, None) is None else real)(*args, **kwargs)
        )
        sampled(accelerated(model, **settings))
    assert state()[0] == layers and all(map(torch.equal, state()[1].values(), weights.values()))
    assert torch.equal(sampled(model).latent, before)


@pytest.mark.parametrize(
    ("settings", "others", "guided", "index", "why"),
    [
        ({}, [gpu(1)], True, 1, "exact"),
        ({}, [gpu(1)], False, None, "CFG 1"),
        ({}, [], True, None, "second CUDA device"),
        ({"offload_blocks": 4}, [gpu(1)], True, None, "offloaded"),
        ({}, [gpu(1, free=3)], True, None, "10.0 GB free"),
        ({}, [gpu(1, "A6000", free=40), gpu(2, free=12), gpu(3, free=15)], True, 3, "exact"),
        ({}, [gpu(1, free=3), gpu(2, "A6000")], True, None, "not the same card"),
        ({"cfg_parallel": "on"}, [gpu(1, free=3), gpu(2, "A6000")], True, 2, "not lossless"),
        ({"tier": "compile"}, [gpu(1)], True, None, "last bit"),
        ({"tier": "compile", "cfg_parallel": "on"}, [gpu(1)], True, 1, "not lossless"),
    ],
)
def test_choosing_the_second_gpu(settings, others, guided, index, why):
    second, reason = parallel.choose_second(
        AccelSettings(**{"cfg_parallel": "auto"} | settings), gpu(), others, 10 * GB, guided
    )
    assert (second and second.device.index) == index and why in reason


@pytest.mark.parametrize("method", [None, "magcache", "forecast"])
def test_two_replicas_give_the_sequential_result_bit_for_bit(model, two_devices, tmp_path, method):
    model = replace(with_lora(model, tmp_path), step_cache=method and StepCacheSettings(method, budget=7))
    both, threads = accelerated(model, cfg_parallel="auto"), set()
    with both.replica().use(["dit"], CPU) as loaded:
        loaded.nets["dit"].proj_out.register_forward_hook(
            lambda *_: threads.add(threading.current_thread().name) and None
        )
    for _ in ("calibrating", "skipping"):
        ours, theirs = (sampled(m, profiles=tmp_path / str(n), steps=10) for n, m in enumerate((both, model)))
        assert torch.equal(ours.latent, theirs.latent) and ours.computed_steps == theirs.computed_steps
    assert "CFG parallel" in ours.report.engaged and any(name.startswith("framekiln-cfg") for name in threads)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("framekiln")]


def test_a_fault_on_the_second_device_surfaces_and_leaves_no_thread(model, two_devices):
    both, calls = accelerated(model, cfg_parallel="on"), iter(range(3))
    with both.replica().use(["dit"], CPU) as loaded:
        hook = loaded.nets["dit"].proj_out.register_forward_hook(
            lambda *_: fail() if next(calls, None) is None else None
        )
    with hook, pytest.raises(RuntimeError, match="injected"):
        sampled(both)
    assert torch.equal(sampled(both).latent, sampled(model).latent)
