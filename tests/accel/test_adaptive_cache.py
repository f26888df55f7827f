"""The adaptive method on our own samplers. check_adaptive_cache.py has the host's."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import CPU

from framekiln.core import schedule
from framekiln.core.accel.step_cache.adapted import Adapted, as_sampler
from framekiln.core.accel.step_cache.adaptive import AdaptiveRun
from framekiln.core.accel.step_cache.fresh_noise import NoiseForecast
from framekiln.core.accel.step_cache.response import UnfitSamplerError, measure
from framekiln.core.families.opening import open_model
from framekiln.core.report import Report
from framekiln.core.sample.measure import psnr
from framekiln.core.sample.sampler import sample
from framekiln.core.sample.solvers import SOLVERS, euler
from framekiln.core.settings.accel import StepCacheSettings
from framekiln.core.settings.request import Request

EULER = as_sampler(euler)
tiny = cache(open_model)


@cache
def run(budget=None, profiles=None, method="adaptive", **request):
    model = replace(tiny("tiny-anima"), step_cache=budget and StepCacheSettings(method, budget=budget))
    request = Request(**{"prompt": "a green triangle", "steps": 30, "batch": 4, "seed": 77} | request)
    return sample(model, request, CPU, profiles=profiles)


def drawing(denoise, x, sigmas):
    """A sampler that jumps to the estimate and adds new noise."""
    for sigma, following in pairwise(sigmas):
        x = (1 - following) * denoise(x, sigma)[0] + following * torch.randn(x.shape)
    return x


def drive(estimate, steps, budget, start, **options):
    """Euler on a model that ignores its latent."""
    sigmas = schedule.sigmas(steps, 3)
    adaptive = AdaptiveRun(measure(EULER, sigmas), budget, True, **options)
    result = EULER(lambda x, level: adaptive.estimate(x, level, lambda moved: estimate(level)[None]), start, sigmas)
    return adaptive.corrected(result), adaptive.computed


def test_eulers_response_is_its_formula():
    sigmas = np.array(schedule.sigmas(12, 3))
    response = measure(EULER, sigmas.tolist())
    expected = np.tril(np.outer(sigmas[:-1], 1 / sigmas[1:-1] - 1 / sigmas[:-2]), -1)
    assert response.weights[:-1, :-1, 0] == pytest.approx(expected, abs=1e-5)
    assert response.weights[-1, :, 0] == pytest.approx(np.eye(12)[-1], abs=1e-5)
    assert response.weights.shape[2] == 1 and not response.fresh.any() and not response.multistep
    assert measure(as_sampler(SOLVERS["dpmpp_2m"]), sigmas.tolist()).multistep


def test_measuring_finds_fresh_noise_and_leaves_the_global_generator_alone():
    before, sigmas = torch.get_rng_state(), schedule.sigmas(12, 3)
    assert measure(drawing, sigmas).fresh[1:] == pytest.approx(sigmas[1:-1], rel=0.06)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("sampler", "why"),
    [
        (lambda denoise, x, sigmas: EULER(lambda *call: denoise(*call).clamp(-1, 1), x, sigmas), "does more with"),
        (lambda denoise, x, sigmas: EULER(denoise, x, sigmas) @ torch.ones(3), "does not run on a trial latent"),
        (lambda denoise, x, sigmas: EULER(denoise, x, schedule.sigmas(600, 1)), "more than 500 times"),
        (lambda denoise, x, sigmas: x, "does not call the model"),
    ],
)
def test_a_sampler_that_does_not_suit_is_named_and_computes_everything(sampler, why):
    with pytest.raises(UnfitSamplerError, match=why):
        measure(sampler, sigmas := schedule.sigmas(12, 3))
    adapted = Adapted(StepCacheSettings("adaptive"), sampler, sigmas, report := Report())
    assert why in report.not_engaged["adaptive"] and adapted.computed_steps == 12
    assert adapted.estimate(torch.ones(1), 0.5, lambda x: 7 * x) == 7


def test_a_sampler_that_leaves_its_trial_is_computed_in_full_from_there():
    adapted = Adapted(StepCacheSettings("adaptive"), EULER, schedule.sigmas(20, 3), report := Report())
    other, start = schedule.sigmas(20, 1), torch.randn(1, 2, 4, 4)
    result = EULER(lambda x, level: adapted.estimate(x, level, lambda x: x.sin()[None]), start, other)
    assert torch.equal(adapted.finish(result), EULER(lambda x, level: x.sin()[None], start, other))
    assert "other calls than in its trial" in report.notes[0]


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_model_that_overflows_midway_gives_what_it_would_without_the_cache(fault):
    start = torch.ones(1, 1, 2, 2)
    result, computed = drive(lambda level: start * (level if level > 0.6 else fault), 30, 12, start)
    assert not result.isfinite().any() and computed[-5:] == [25, 26, 27, 28, 29]


@settings(max_examples=25)
@given(st.integers(3, 90), st.floats(0.01, 0.99), st.sets(st.floats(0.05, 0.95), max_size=3))
def test_the_budget_is_spent_exactly_and_a_break_is_always_computed(steps, share, places):
    budget, breaks = max(1, int(steps * share)), {max(1, int(place * steps)) for place in places}
    start = torch.ones(1, 1, 2, 2)
    result, computed = drive(lambda level: start * np.sin(9 * level), steps, budget, start, breaks=breaks)
    assert len(set(computed)) == len(computed) == max(budget, 1 + len(breaks))
    assert {0, *breaks} <= set(computed) and result.isfinite().all()


def test_steps_go_where_any_stream_is_restless_whatever_its_scale():
    def chosen(scale, where):
        def estimate(level):
            restless = np.sin(60 * level) * np.exp(-(((level - where) / 0.1) ** 2))
            return torch.tensor([[[5 + level] * 4 + [scale * (5 + level + restless)] * 4]], dtype=torch.float32)

        return drive(estimate, 60, 20, torch.zeros(1, 1, 8), streams=[(1, 1, 2, 2)] * 2)[1]

    def near(where, computed):
        return sum(abs(schedule.sigmas(60, 3)[step] - where) < 0.15 for step in computed)

    assert chosen(2**-10, 0.7) == chosen(1, 0.7)
    assert near(0.7, chosen(2**-10, 0.7)) > near(0.7, chosen(0, 0.7))


def test_the_noise_forecast_learns_a_wiener_filter_and_carries_it_to_the_next_level():
    radii = torch.hypot(torch.fft.fftfreq(64)[:, None], torch.fft.rfftfreq(64))
    power = 1 / (0.2 + 10 * radii) ** 2

    def denoised(noise, ratio):
        return torch.fft.irfft2(torch.fft.rfft2(noise) * power / (power + ratio**2))

    first, second = torch.randn(2, 1, 4, 64, 64, generator=torch.manual_seed(0))
    forecast = NoiseForecast(first.shape)
    assert not forecast.effect(first, 1.0).any()
    forecast.learn(denoised(first, 1.0), 1.0)
    expected = denoised(second, 0.5)
    assert (forecast.effect(second, 0.5) - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_first_run_skips_saves_nothing_and_is_repeated_exactly(solver, tmp_path):
    first = run(14, tmp_path, solver=solver)
    assert first.computed_steps == 14 and not list(tmp_path.iterdir())
    assert "computed 14 of 30 steps (chosen as the run went, with no profile: 1, 2," in first.describe()
    assert torch.equal(run.__wrapped__(14, tmp_path, solver=solver).pixels, first.pixels)


@pytest.mark.parametrize("solver", SOLVERS)
def test_over_several_prompts_it_beats_the_calibrated_forecast(solver, tmp_path):
    run(14, tmp_path, "forecast", seed=1, batch=1)
    leads = []
    for prompt in ("a green triangle", "a purple square", "a cyan circle"):
        own = {"prompt": prompt, "solver": solver}
        ours, theirs = (run(14, tmp_path, method, **own).pixels for method in ("adaptive", "forecast"))
        leads.append(psnr(ours, run(**own).pixels) - psnr(theirs, run(**own).pixels))
    assert np.mean(leads) > 2, leads


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("budget", [3, 5, 7, 10, 14, 20])
def test_it_beats_fewer_steps_or_says_that_it_may_not(solver, budget):
    full, ours = run(solver=solver).pixels, run(budget, solver=solver)
    lead = psnr(ours.pixels, full) - psnr(run(steps=budget, solver=solver).pixels, full)
    warned = f"Simply taking {budget} steps may do as well" in ours.describe()
    assert (warned or lead > 1) and not (warned and budget == 20)


@pytest.mark.parametrize("solver", SOLVERS)
def test_guidance_that_pushes_back_does_not_make_the_forecast_swing(solver):
    """For this prompt the slope is about -3.5. A forecast that ignores it turns the triangle yellow."""
    full, ours = (run(budget, solver=solver, seed=1).pixels for budget in (None, 14))
    assert psnr(ours, full) > psnr(run(steps=14, solver=solver, seed=1).pixels, full)


def test_recalibrate_is_listed_as_unread():
    model = replace(tiny("tiny-anima"), step_cache=StepCacheSettings("adaptive", recalibrate=True))
    assert sample(model, Request("a red circle", steps=10), CPU).report.not_engaged.keys() == {"recalibrate"}
