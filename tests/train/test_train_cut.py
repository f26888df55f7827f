"""`cut_below` and `cut_above` keep the shape of the distribution within their range."""

import math
import time
from dataclasses import replace

import pytest
import torch

from framekiln.core.pipeline.trainable import FamilyNetwork
from framekiln.core.settings.train import TIMESTEP_SAMPLINGS, TrainSettings
from framekiln.core.train.objective import draw_levels

COUNT = 20_000


def drawn(settings, count=COUNT, seed=0):
    return draw_levels(count, settings, torch.Generator().manual_seed(seed), 1024)


def same_distribution(ours, theirs):
    """Kolmogorov-Smirnov, at one in ten thousand."""
    ours, theirs = ours.sort().values, theirs.sort().values
    shares = [torch.searchsorted(values, ours, right=True) / len(values) for values in (ours, theirs)]
    return (shares[0] - shares[1]).abs().max() < 2.23 * math.sqrt(1 / len(ours) + 1 / len(theirs))


@pytest.mark.parametrize(("low", "high"), [(0, 875), (875, 1000), (300, 600)])
@pytest.mark.parametrize("mode", TIMESTEP_SAMPLINGS)
def test_a_cut_is_what_drawing_again_gives(mode, low, high):
    whole = TrainSettings(timestep_sampling=mode, timestep_shift=3, timestep_scale=1.5, timestep_mean=-0.5)
    levels, ours = drawn(whole, 400_000, seed=1), drawn(replace(whole, cut_below=low, cut_above=high))
    assert low / 1000 <= ours.double().min() and ours.double().max() < high / 1000
    assert same_distribution(ours, levels[(levels >= low / 1000) & (levels < high / 1000)])


def test_min_timestep_squeezes_and_a_cut_then_cuts_that():
    whole = TrainSettings(timestep_shift=3)
    squeezed = replace(whole, min_timestep=500)
    torch.testing.assert_close(drawn(squeezed), 0.5 + drawn(whole) / 2)
    assert not same_distribution(drawn(squeezed), drawn(replace(whole, cut_below=500)))
    levels = drawn(squeezed, 400_000, seed=1)
    assert same_distribution(drawn(replace(squeezed, cut_above=800)), levels[levels < 0.8])


@pytest.mark.parametrize(("side", "cut"), [(1, {"cut_below": 999}), (-1, {"cut_above": 1})])
def test_a_range_of_one_draw_in_400_billion_is_quick_and_has_the_tails_mean(side, cut):
    settings, began = TrainSettings(timestep_sampling="sigmoid", **cut), time.process_time()
    normal = side * drawn(settings).double().logit()
    for seed in range(100):
        drawn(settings, 1, seed)
    assert time.process_time() - began < 1
    edge = math.log(999)
    mean = math.exp(-(edge**2) / 2) / math.sqrt(2 * math.pi) / (math.erfc(edge / math.sqrt(2)) / 2)
    assert normal.mean() == pytest.approx(mean, abs=4 * normal.std().item() / math.sqrt(COUNT))


@pytest.mark.parametrize(("mode", "draw"), [("uniform", torch.rand), ("sigmoid", torch.randn)])
def test_an_uncut_run_draws_one_number_a_level_as_released_runs_did(mode, draw):
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = draw(5, generator=theirs)
    levels = draw_levels(5, TrainSettings(timestep_sampling=mode), ours)
    assert torch.equal(levels, expected.sigmoid() if mode == "sigmoid" else expected)
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_steps_validation_and_the_self_check_stay_inside_the_range(kiln, monkeypatch):
    seen, error = {"step": [], "validation": [], "check": []}, FamilyNetwork.prediction_error

    def watched(network, latents, noise, levels, *more):
        seen["step" if torch.is_grad_enabled() else "validation"] += levels.tolist()
        return error(network, latents, noise, levels, *more)

    monkeypatch.setattr(FamilyNetwork, "prediction_error", watched)
    monkeypatch.setattr(FamilyNetwork, "check_gradients", lambda _, batch, level, report: seen["check"].append(level))
    kiln.train(cut_below=900, cut_above=950, blocks="5")
    assert all(levels and min(levels) >= 0.9 and max(levels) < 0.95 for levels in seen.values())
