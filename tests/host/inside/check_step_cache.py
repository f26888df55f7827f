"""The methods that calibrate, as a MODEL patch under the host's own sampler."""

import logging
from functools import cache

import pytest
import torch
from natives import FAMILIES, build, ksample, prompt
from stock_cases import distance

# isort: split
import comfy.model_management
import comfy.sd
import folder_paths
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT
from pack.core.errors import KilnError
from pack.core.settings.accel import CALIBRATED_METHODS, StepCacheSettings
from pack.nodes.host import block_stack
from pack.nodes.host.step_cache import with_step_cache

stock = cache(build)
each_method = pytest.mark.parametrize("method", CALIBRATED_METHODS)


@pytest.fixture(autouse=True)
def said(tmp_path, caplog):
    folder_paths.set_output_directory(str(tmp_path))
    caplog.set_level(logging.INFO)
    return lambda: [message for message in caplog.messages if message.startswith("Framekiln")][-1]


def patched(model, method, **settings):
    return with_step_cache(model, StepCacheSettings(method, **{"budget": 8} | settings), None)


def calibrated(model, method, **settings):
    ksample(cached := patched(model, method, **settings))
    return cached


def block_runs(model, **settings):
    """The sample, and how often the first block ran."""
    net, runs = model.model.diffusion_model, []
    with getattr(net, block_stack.layout_of(net).lists[0])[0].register_forward_hook(lambda *_: runs.append(1)):
        return ksample(model, **settings), len(runs)


@each_method
@pytest.mark.parametrize("family", FAMILIES)
def test_calibrates_exactly_then_skips_and_leaves_the_parent_alone(family, method, said):
    parent = stock(family)
    expected, cached = ksample(parent), patched(parent, method)
    assert torch.equal(ksample(cached), expected) and "to calibrate" in said()
    skipping, runs = block_runs(cached)
    assert runs <= 8 and f"computed {runs} of 12 steps" in said()
    assert 0 < distance(skipping, expected) < 0.25
    assert torch.equal(ksample(patched(parent, "magcache", budget=None, threshold=0)), expected)
    assert torch.equal(ksample(patched(parent, method, budget=12)), expected)
    assert torch.equal(ksample(parent), expected)


@each_method
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cancel_inside_the_model_leaks_nothing(family, method):
    parent = stock(family)
    expected, cached = ksample(parent), calibrated(parent, method)
    first, net = ksample(cached), parent.model.diffusion_model
    for fatal_call in (5, 6, 7):
        calls = iter(range(fatal_call))

        def cancel(*_, calls=calls):
            if next(calls, None) is None:
                raise comfy.model_management.InterruptProcessingException

        with (
            getattr(net, block_stack.layout_of(net).head).register_forward_hook(cancel),
            pytest.raises(comfy.model_management.InterruptProcessingException),
        ):
            ksample(cached, scale=2)
        assert not any(module._forward_pre_hooks for module in net.modules())
    assert torch.equal(ksample(cached), first) and torch.equal(ksample(parent), expected)


@each_method
@pytest.mark.parametrize(
    "case",
    [
        {"batch": 2},
        {"cfg": 1.0},
        {"negative": prompt(2, length=9)},
        {"steps": 30, "scheduler": "beta"},
        {"denoise": 0.6, "latent": torch.ones(1, 32, 2, 2, 2)},
        {"sampler": "dpmpp_2m"},
        {"sampler": "uni_pc"},
        {"positive": prompt(1, concat_latent_image=torch.ones(1, 32, 2, 2, 2), concat_mask=torch.zeros(1, 1, 2, 2, 2))},
        {"positive": prompt(1, strength=0.7) + prompt(3, length=4, strength=0.3)},
    ],
    ids=lambda case: "-".join(case),
)
def test_one_profile_serves_other_shapes_prompts_and_schedules(method, case, said):
    parent = stock("HunyuanVideo15")
    cached = calibrated(parent, method)
    (expected, all_runs), (ours, runs) = block_runs(parent, **case), block_runs(cached, **case)
    assert runs < all_runs and 0 < distance(ours, expected) < 0.25 and "adds noise" not in said()


@each_method
def test_batching_the_prompts_or_not_gives_the_same(method):
    cached = calibrated(stock("HunyuanVideo15"), method)
    together, apart = block_runs(cached), cached.clone()
    apart.get_free_memory = lambda device: 0
    apart = block_runs(apart)
    assert apart[1] == 2 * together[1] and distance(apart[0], together[0]) < 1e-5


@each_method
def test_a_prompt_that_starts_on_a_skipped_step_is_computed(method, said):
    parent = stock("HunyuanVideo15")
    cached, notes = calibrated(parent, method, budget=5), []
    for percent in (0.55, 0.65):
        relay = prompt(1, end_percent=percent) + prompt(7, start_percent=percent)
        assert distance(ksample(cached, positive=relay), ksample(parent, positive=relay)) < 0.3
        notes.append(said())
    assert any("began or changed shape midway" in note for note in notes)


@each_method
@pytest.mark.parametrize(("sampler", "why"), [("heun", "second calls"), ("dpm_2", "between"), ("dpmpp_sde", "between")])
def test_two_call_samplers_calibrate_and_run_their_extra_calls_in_full(method, sampler, why, said):
    parent = stock("WAN21_T2V")
    (expected, all_runs), cached = block_runs(parent, sampler=sampler), patched(parent, method)
    assert torch.equal(ksample(cached, sampler=sampler), expected)
    ours, runs = block_runs(cached, sampler=sampler)
    assert 12 < runs < all_runs and why in said() and distance(ours, expected) < 0.25
    assert "12 of 12" not in said()
    assert ("skipped some of the model's calls" in said()) == (sampler == "heun")


@pytest.mark.parametrize("sampler", ["euler_ancestral", "er_sde"])
def test_the_forecast_notices_a_sampler_that_adds_noise(sampler, said):
    assert ksample(calibrated(stock("Anima"), "forecast"), sampler=sampler).isfinite().all()
    assert "adds noise" in said()


@each_method
def test_skip_layer_guidance(method, said):
    guided = SkipLayerGuidanceDiT.execute(stock("Flux"), 2.0, 0.1, 0.9, "1", "")[0]
    assert 0 < distance(ksample(calibrated(guided, method)), ksample(guided)) < 0.25 and "second calls" in said()


class Control:
    """Adds to the tokens between blocks, as a ControlNet does."""

    previous_controlnet = extra_hooks = None

    def __init__(self):
        self.multigpu_clones = {}

    def get_control(self, x, *args):
        return {"input": [torch.ones(len(x), 4, 32)], "output": []}

    def __getattr__(self, name):
        answers = {"inference_memory_requirements": 0, "get_models": [], "get_extra_hooks": []}
        return (
            (lambda *args: answers.get(name))
            if name in (*answers, "pre_run", "cleanup")
            else object.__getattribute__(self, name)
        )


def test_magcache_computes_in_full_under_a_controlnet_and_the_forecast_need_not(said):
    parent, positive = stock("Flux"), prompt(1, control=Control(), control_apply_to_uncond=True)
    expected = ksample(parent, positive=positive)
    assert not torch.equal(expected, ksample(parent))
    assert torch.equal(ksample(calibrated(parent, "magcache"), positive=positive), expected) and "ControlNet" in said()
    assert 0 < distance(ksample(calibrated(parent, "forecast"), positive=positive), expected) < 0.25


@each_method
def test_a_lora_shares_its_bases_profile(method, said):
    parent, generator = build("WAN21_T2V"), torch.Generator().manual_seed(0)
    layers = {name: layer for name, layer in parent.model.named_modules() if isinstance(layer, torch.nn.Linear)}
    lora = {
        f"{name}.lora_A.weight": torch.randn(2, layer.in_features, generator=generator) / 9
        for name, layer in layers.items()
    }
    lora |= {
        f"{name}.lora_B.weight": torch.randn(layer.out_features, 2, generator=generator) / 9
        for name, layer in layers.items()
    }
    tuned = comfy.sd.load_lora_for_models(parent, None, lora, 1.0, 0)[0]
    cached = calibrated(parent, method)
    plain, expected = ksample(cached), ksample(tuned)
    assert distance(ksample(patched(tuned, method)), expected) < distance(plain, expected) and "of 12 steps" in said()
    assert torch.equal(ksample(cached), plain)


@each_method
def test_two_experts_get_a_curve_each(method, tmp_path, said):
    experts = [patched(build("WAN21_T2V", seed), method, budget=7) for seed in (1, 2)]
    for outcome in ("to calibrate", "of 10 steps"):
        halfway = ksample(experts[0], steps=20, last_step=10)
        assert outcome in said()
        ksample(experts[1], steps=20, start_step=10, latent=halfway)
        assert outcome in said()
    assert len(list(tmp_path.glob("framekiln/profiles/*.json"))) == 2
    ksample(experts[0], steps=20)
    assert "to calibrate" in said()


def test_compile(said):
    compiled = build("WAN21_T2V")
    set_torch_compile_wrapper(compiled, backend="eager", keys=["diffusion_model.blocks.0"])
    expected = ksample(compiled)
    assert 0 < distance(ksample(calibrated(compiled, "forecast")), expected) < 0.25
    assert torch.equal(ksample(calibrated(compiled, "magcache")), expected) and "compiled model" in said()


def test_caches_never_stack(said):
    parent = stock("Flux")
    once = ksample(calibrated(parent, "forecast"))
    assert torch.equal(ksample(patched(calibrated(parent, "magcache"), "forecast")), once) and "replaced" in said()
    easy = EasyCacheNode.execute(parent, 0.2, 0.15, 0.95, False)[0]
    assert torch.equal(ksample(patched(easy, "forecast")), ksample(easy)) and "another step cache" in said()


def test_the_forecast_needs_no_knowledge_of_the_model(monkeypatch, said):
    monkeypatch.setattr(block_stack, "_LAYOUTS", {})
    ksample(calibrated(stock("Flux"), "forecast"))
    assert "computed 8 of 12" in said()
    ksample(patched(stock("Flux"), "magcache"))
    assert "doesn't know the blocks of Flux" in said()


def test_a_published_table_needs_no_calibration(said):
    ksample(patched(stock("HunyuanVideo15"), "magcache", budget=None, table="hunyuan_video1.5"), steps=20)
    assert "computed 12 of 20 steps" in said()


def test_a_rollback_that_fails_raises(monkeypatch):
    cached = calibrated(build("WAN21_T2V"), "magcache")
    kind = type(cached.model.diffusion_model)

    def refuse(net, name, value):
        if name == "blocks" and len(value):
            raise RuntimeError
        torch.nn.Module.__setattr__(net, name, value)

    monkeypatch.setattr(kind, "__setattr__", refuse)
    with pytest.raises(KilnError, match="restart ComfyUI"):
        ksample(cached)


def test_a_host_without_the_hooks_is_told_so(monkeypatch):
    monkeypatch.delattr("comfy.patcher_extension.WrappersMP.PREDICT_NOISE")
    with pytest.raises(KilnError, match=r"0.29 or later"):
        patched(stock("Flux"), "forecast")


@each_method
def test_the_hosts_multi_gpu_threads(method, monkeypatch):
    """Its own threaded path, with two CPU devices standing in for the GPUs."""
    parent = build("HunyuanVideo15")
    cached, case = calibrated(parent, method), {"negative": prompt(2, length=9)}
    expected, twin, runs = ksample(cached, **case), build("HunyuanVideo15"), []
    twin.load_device, twin.is_multigpu_base_clone = torch.device("cpu", 1), True
    twin.model.diffusion_model.double_blocks[0].register_forward_hook(lambda *_: runs.append(1))
    monkeypatch.setattr(comfy.model_management, "set_torch_device", lambda device: None)
    monkeypatch.setattr(type(cached), "match_multigpu_clones", lambda patcher: None)
    cached.set_additional_models("multigpu", [twin])
    assert torch.equal(ksample(cached, **case), expected) and 0 < len(runs) <= 8
