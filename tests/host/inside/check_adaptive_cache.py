"""The adaptive method under each of the host's samplers, and the node's comparison."""

import logging
import re
import types
from functools import cache

import pytest
import torch
from natives import build, ksample, prompt
from stock_cases import distance

# isort: split
import comfy.model_management
import comfy.samplers
import folder_paths
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT
from pack.core.sample.measure import psnr
from pack.core.settings.accel import METHODS, StepCacheSettings
from pack.nodes.host.step_cache import with_step_cache

stock = cache(build)
VAE = types.SimpleNamespace(decode=lambda latent: (latent[:, :3] / 8).sigmoid().movedim(1, -1))


@pytest.fixture(autouse=True)
def said(tmp_path, caplog):
    folder_paths.set_output_directory(str(tmp_path))
    folder_paths.set_temp_directory(str(tmp_path / "temp"))
    caplog.set_level(logging.INFO)
    return lambda: [message for message in caplog.messages if message.startswith("Framekiln")][-1]


def adaptive(model, budget=10, vae=None, method="adaptive"):
    return with_step_cache(model, StepCacheSettings(method, budget=budget), None, vae)


def counted(model, steps=20, **settings):
    calls = []
    with model.model.diffusion_model.register_forward_hook(lambda *_: calls.append(1)):
        return ksample(model, steps, **settings), len(calls)


@pytest.mark.parametrize("sampler", [name for name in comfy.samplers.SAMPLER_NAMES if name != "dpm_adaptive"])
def test_every_sampler_skips_half_its_calls_and_comes_closer_than_fewer_steps(sampler, said, tmp_path):
    parent, case = stock("Flux"), {"sampler": sampler, "denoise": 0.9}
    (full, all_calls), (ours, calls) = counted(parent, **case), counted(adaptive(parent), **case)
    assert abs(calls - all_calls / 2) <= 0.5 and f"computed {calls} of {all_calls}" in said()
    assert distance(ours, full) < distance(ksample(parent, 10, **case), full) and not list(tmp_path.iterdir())


def test_a_sampler_that_chooses_its_own_steps_is_left_alone(said):
    parent, case = stock("Flux"), {"sampler": "dpm_adaptive", "denoise": 0.3}
    assert torch.equal(ksample(adaptive(parent), **case), ksample(parent, **case))
    assert "adaptive: not used, this sampler" in said()


@pytest.mark.parametrize("sampler", ["euler", "er_sde"])
def test_a_masks_kept_part_is_kept(sampler):
    parent, mask = stock("Flux"), torch.tensor([1.0, 1, 0, 0]).expand(1, 1, 4, 4)
    case = {"sampler": sampler, "latent": torch.ones(1, 16, 4, 4), "noise_mask": mask, "steps": 20}
    ours, full = ksample(adaptive(parent), **case), ksample(parent, **case)
    torch.testing.assert_close(ours[..., 2:], full[..., 2:], atol=1e-4, rtol=0)
    assert 0 < distance(ours, full) < 0.1


def test_a_prompt_that_starts_midway_is_computed_there_within_the_budget(said):
    parent = stock("HunyuanVideo15")
    for percent, step in ((0.52, "12"), (0.57, "13")):
        relay = {"positive": prompt(1, end_percent=percent) + prompt(7, start_percent=percent)}
        ours, calls = counted(adaptive(parent), **relay)
        assert calls == 10 and "began or ended midway" in said()
        assert step in re.search(r"no profile: (.*);", said())[1].split(", ")
        assert distance(ours, full := ksample(parent, 20, **relay)) < distance(ksample(parent, 10, **relay), full)


def test_skip_layer_guidance_is_skipped_with_its_step():
    guided = SkipLayerGuidanceDiT.execute(stock("Flux"), 2.0, 0.0, 1.0, "1", "")[0]
    (full, all_calls), (ours, calls) = counted(guided), counted(adaptive(guided))
    assert 2 * calls == all_calls and distance(ours, full) < distance(ksample(guided, 10), full)


@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
def test_two_experts(sampler):
    def relay(experts, steps):
        halfway = ksample(experts[0], steps, sampler=sampler, last_step=steps // 2)
        return ksample(experts[1], steps, sampler=sampler, start_step=steps // 2, latent=halfway, noisy=False)

    experts = [stock("WAN21_T2V", seed) for seed in (1, 2)]
    full = relay(experts, 24)
    assert distance(relay([adaptive(expert, 6) for expert in experts], 24), full) < distance(relay(experts, 12), full)


def test_a_cancel_leaves_nothing_and_a_seed_gives_its_picture_again():
    def cancel(*_):
        raise comfy.model_management.InterruptProcessingException

    cached = adaptive(stock("Flux"))
    first = ksample(cached, 20, sampler="er_sde")
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        ksample(cached, 20, scale=2, callback=lambda step, *_: step < 7 or cancel())
    assert torch.equal(ksample(cached, 20, sampler="er_sde"), first)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("family", "sampler"), [("Flux", "uni_pc"), ("WAN21_T2V", "euler")])
def test_the_comparison_gives_the_figures_of_three_separate_runs(method, family, sampler, said, tmp_path):
    parent, case = stock(family), {"sampler": sampler, "scheduler": "beta"}
    ksample(adaptive(parent, method=method), 20, **case)
    alone = ksample(adaptive(parent, method=method), 20, **case)
    calls = int(re.search(r"computed (\d+) of 20", said())[1])
    assert torch.equal(ksample(adaptive(parent, vae=VAE, method=method), 20, **case), alone)
    full, fewer = (VAE.decode(ksample(parent, steps, **case)) for steps in (20, calls))
    expected = [f"{psnr(pixels, full):.1f}" for pixels in (VAE.decode(alone), fewer)]
    assert re.findall(rf"{calls} steps: [\d.]+ s, ([\d.]+) dB", said()) == expected
    assert ("did as well" in said()) == (float(expected[0]) - float(expected[1]) < 1)
    assert len(list(tmp_path.glob("temp/*.png"))) == 1
