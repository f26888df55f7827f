import itertools
import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import CPU, command
from oracles import oracle_json
from PIL import Image

from framekiln.core import schedule
from framekiln.core.accel.step_cache import forecast_plan, magcache, policy
from framekiln.core.accel.step_cache.calibration import Calibration
from framekiln.core.accel.step_cache.published import tables
from framekiln.core.accel.step_cache.run import StepCacheRun
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.report import Report
from framekiln.core.sample.measure import psnr
from framekiln.core.sample.sampler import profile_file, sample
from framekiln.core.settings.accel import CALIBRATED_METHODS, METHODS, StepCacheSettings
from framekiln.core.settings.request import Request

each_method = pytest.mark.parametrize("method", CALIBRATED_METHODS)


@pytest.fixture(scope="module")
def model():
    return open_model("tiny-anima")


@pytest.fixture(scope="module")
def profiles(model, tmp_path_factory):
    run(model, folder := tmp_path_factory.mktemp("profiles"), StepCacheSettings(), prompt="a blue square", seed=9)
    return folder


def run(model, profiles, settings, progress=lambda *_: None, **request):
    request = Request(**{"prompt": "a red circle", "steps": 20} | request)
    return sample(replace(model, step_cache=settings), request, CPU, profiles=profiles, progress=progress)


def profile_text(**changes):
    return json.dumps({"format": 1, "calibrations": [{"sigmas": [1, 0.5, 0], "ratios": [[1, 1]]} | changes]})


def bending(sigmas, where):
    """A calibration of a velocity that turns sharply around one noise level."""
    angles = torch.tensor([(sigma - where) * 25 for sigma in sigmas[:-1]], dtype=torch.float64).tanh()
    velocities = torch.stack([angles.cos(), angles.sin()], dim=1)
    return Calibration(sigmas, gram=(velocities @ velocities.T).tolist())


@pytest.mark.oracle
def test_magcache_published_tables_are_shipped_unchanged():
    for name, table in oracle_json("magcache-published.json")["tables"].items():
        assert (tables()[name]["ratios"], tables()[name].get("recommended")) == (
            table["ratios"],
            table.get("recommended"),
        )


@pytest.mark.parametrize("shift", [1, 5, 7])
def test_the_published_hunyuan_table_computes_12_of_20_steps(shift):
    settings = StepCacheSettings("magcache", threshold=0.03, max_skip=2, retention=0.25, table="hunyuan_video1.5")
    assert sum(policy.from_table(settings, schedule.sigmas(20, shift)).computed) == 12


def test_magcaches_rule_by_hand():
    assert [sum(magcache.plan([[1.0] * 50], rule)) for rule in magcache.PRESETS.values()] == [26, 20, 20]
    # The errors are 0.05, then 0.05 + 0.1025; after the reset 0.2; then 0, 0, and the skip limit.
    ratios = [[1, 1.05, 1.05, 0.8, 1, 1, 1]]
    assert magcache.plan(ratios, magcache.Rule(0.1, 2, 0)) == [True, False, True, True, False, False, True]
    assert magcache.plan([[1] * 7, *ratios], magcache.Rule(0.1, 2, 0)) == magcache.plan(
        ratios, magcache.Rule(0.1, 2, 0)
    )
    assert all(magcache.plan([[1.0] * 9], magcache.Rule(0, 3, 0)))


def test_ratios_follow_the_noise_level_and_not_the_step():
    def ratios(sigmas):
        return [1, *(math.exp(later - sigma) for sigma, later in itertools.pairwise(sigmas[:-1]))]

    known, wanted = schedule.sigmas(20, 3), schedule.sigmas(33, 1)[11:]
    assert Calibration(known, [ratios(known)]).ratios_at(wanted)[0] == pytest.approx(ratios(wanted))


@given(st.integers(3, 120), st.floats(0.01, 0.99), st.sampled_from(CALIBRATED_METHODS))
def test_a_budget_is_never_exceeded(steps, share, method):
    budget = max(1, int(steps * share))
    known = replace(bending(schedule.sigmas(20, 3), 0.6), ratios=tables()["hunyuan_video1.5"]["ratios"])
    computed = policy.from_calibrations(
        StepCacheSettings(method, budget=budget), schedule.sigmas(steps, 5), [known]
    ).computed
    assert len(computed) == steps and computed[0] and sum(computed) <= budget
    assert method == "magcache" or sum(computed) == budget


@pytest.mark.parametrize("where", [0.3, 0.7])
def test_the_forecast_spends_its_steps_where_the_velocity_turns(where):
    sigmas = schedule.sigmas(50, 1)
    computed = forecast_plan.plan(bending(schedule.sigmas(30, 1), where), sigmas, 14)
    assert sum(chosen for chosen, sigma in zip(computed, sigmas, strict=False) if abs(sigma - where) < 0.15) >= 9


@each_method
def test_the_first_run_calibrates_and_later_ones_skip(model, tmp_path, method):
    settings, plain, runs = StepCacheSettings(method), run(model, None, None), []
    first = run(model, tmp_path, settings)
    assert torch.equal(first.pixels, plain.pixels) and first.computed_steps == 20
    assert str(profile_file(model, tmp_path).path) in first.report.not_engaged[method]
    with (
        model.use(["dit"], CPU) as loaded,
        loaded.nets["dit"].transformer_blocks[0].register_forward_hook(lambda *_: runs.append(1)),
    ):
        second = run(open_model("tiny-anima"), tmp_path, settings), run(model, tmp_path, settings)
    assert torch.equal(second[0].pixels, second[1].pixels) and method in second[0].report.engaged
    assert len(runs) == 2 * second[1].computed_steps < 40 and 25 < psnr(second[0].pixels, plain.pixels) < 100


@each_method
@pytest.mark.parametrize(
    "change", [{"batch": 2}, {"cfg": 1}, {"steps": 31, "shift": 1.5}, {"solver": "dpmpp_2m"}, {"width": 80}]
)
def test_one_profile_serves_other_requests(model, profiles, method, change):
    result = run(model, profiles, StepCacheSettings(method, budget=13), **change)
    assert result.computed_steps <= 13 and psnr(result.pixels, run(model, None, None, **change).pixels) > 25


def test_the_forecast_beats_magcache_and_fewer_steps(model, profiles):
    request = {"prompt": "a green triangle", "batch": 6, "steps": 50}
    full, fewer = (run(model, None, None, **request | {"steps": steps}).pixels for steps in (50, 20))
    ours, theirs = (
        psnr(run(model, profiles, StepCacheSettings(m, budget=20), **request).pixels, full) for m in CALIBRATED_METHODS
    )
    assert ours > max(theirs + 6, psnr(fewer, full) + 3)


@each_method
def test_a_cancelled_run_at_another_size_leaves_nothing_behind(model, profiles, tmp_path, method):
    def cancel(stage, done, total):
        if stage == "Sampling" and done == 11:
            raise KeyboardInterrupt

    first = run(model, profiles, StepCacheSettings(method))
    for folder in (profiles, tmp_path):
        with pytest.raises(KeyboardInterrupt):
            run(model, folder, StepCacheSettings(method), cancel, width=96)
    assert torch.equal(run(model, profiles, StepCacheSettings(method)).pixels, first.pixels) and not list(
        tmp_path.iterdir()
    )


def test_few_steps_get_advice_and_no_cache(model, profiles):
    result = run(model, profiles, StepCacheSettings(), steps=6)
    assert result.computed_steps == 6 and "lower the step count instead" in result.report.not_engaged["forecast"]
    assert run(model, profiles, StepCacheSettings(budget=4), steps=6).computed_steps == 4


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        (StepCacheSettings("forecast"), set()),
        (StepCacheSettings("forecast", threshold=0, table="flux"), {"threshold", "table"}),
        (StepCacheSettings("forecast", max_skip=0, retention=0.5), {"max_skip", "retention"}),
        (StepCacheSettings("magcache", threshold=0.1, table="flux"), set()),
        (StepCacheSettings("magcache", table="flux", recalibrate=True), {"recalibrate"}),
    ],
)
def test_settings_that_the_method_does_not_read_are_listed(model, profiles, settings, ignored):
    cache = StepCacheRun(settings, schedule.sigmas(20, 3), profile_file(model, profiles), report := Report())
    assert cache.plan and report.not_engaged.keys() == ignored


def test_another_model_does_not_use_this_profile(profiles):
    assert profile_file(open_model("tiny-hunyuan15"), profiles).read() == []


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "calibrations": [{"sigmas": [1, 0.5, 0], "gram": [[1]]}]}'])
def test_a_damaged_profile_is_named_and_replaced(model, tmp_path, text):
    (file := profile_file(model, tmp_path)).path.write_text(text)
    assert "damaged" in run(model, tmp_path, StepCacheSettings(), steps=10).describe() and len(file.read()) == 1


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000,
        profile_text(sigmas=["1", "0.5", "0"]),
        profile_text(sigmas=[[1], [0.5], [0]]),
        profile_text(sigmas=[math.inf, 0.5, 0]),
        profile_text(sigmas=[10**400, 0.5, 0]),
        profile_text(sigmas=[1, 5e-324, 0]),
        profile_text(sigmas=list(range(100_000, 0, -1))),
        profile_text(ratios=[["1", "1"]]),
        profile_text(ratios=[[1, 1e300]]),
        profile_text(gram=[["1", "0"], ["0", "1"]]),
        profile_text(gram=[[1e308, 0], [0, 1]]),
        profile_text(gram=[[1, None], [0, 1]]),
    ],
    ids=lambda text: text[40:80],
)
def test_a_profile_that_is_json_but_no_calibration_is_damaged_too(model, tmp_path, text):
    (file := profile_file(model, tmp_path)).path.write_text(profile_text())
    assert len(file.read()) == 1
    file.path.write_text(text)
    with pytest.raises(KilnError, match="damaged"):
        file.read()


def test_a_newer_releases_profile_is_kept(model, tmp_path):
    (path := profile_file(model, tmp_path).path).write_text(text := json.dumps({"format": 2}))
    assert (
        "newer Framekiln" in run(model, tmp_path, StepCacheSettings(), steps=10).describe() and path.read_text() == text
    )


def test_calibrate_reports_each_preset_and_sample_finds_its_profile(tmp_path, capsys):
    result = command(capsys, "calibrate", "--model", "tiny-anima", "--steps", 14)
    rows = {(row["method"], row["preset"]): row for row in result["presets"]}
    assert len(rows) == 9 and Image.open(result["picture"]).height > 10 * 192
    for method in METHODS:
        best, fastest = rows[method, "quality"], rows[method, "fast"]
        assert 14 > best["computed_steps"] > fastest["computed_steps"]
        assert best["psnr"] > fastest["psnr"] and best["fewer_steps_psnr"] > fastest["fewer_steps_psnr"]
    for method in METHODS:
        flags = ("--prompt", "a red circle", "--out", tmp_path, "--step-cache", method, "--budget", 12)
        assert command(capsys, "sample", "--model", "tiny-anima", *flags)["computed_steps"] <= 12
    assert "nothing to calibrate" in command(capsys, "calibrate", "--model", "tiny-anima", "--steps", 4, status=2)
