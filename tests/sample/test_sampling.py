import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from kit import CPU, anima_tensors, hunyuan_tensors, saved, with_dit
from PIL import Image

from framekiln.core import schedule
from framekiln.core.demo import judge, shapes
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import ASSETS, open_model
from framekiln.core.report import Report
from framekiln.core.sample import solvers
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request


@pytest.fixture(scope="module")
def anima():
    return open_model("tiny-anima")


@pytest.fixture(scope="module")
def hunyuan():
    return open_model("tiny-hunyuan15")


def dit_calls(model, request):
    calls = []
    with (
        model.use(["dit"], CPU) as loaded,
        loaded.nets["dit"].proj_out.register_forward_hook(lambda *_: calls.append(1)),
    ):
        sample(model, request, CPU)
    return len(calls)


@pytest.mark.parametrize(("name", "megabytes"), [("tiny-anima", 8), ("tiny-hunyuan15", 10)])
def test_the_tiny_models_are_tiny(name, megabytes):
    assert sum(file.stat().st_size for file in (ASSETS / name).rglob("*") if file.is_file()) <= megabytes * 10**6


def test_tiny_anima_follows_the_prompts_colour(anima):
    followed = 0
    for seed in range(32):
        colour = list(shapes.COLOURS)[seed % 6]
        result = sample(anima, Request(shapes.caption(colour, shapes.SHAPES[seed // 6 % 3]), seed=seed, steps=10), CPU)
        followed += judge.colour_of(result.pixels[0, 0].numpy()) == colour
    assert followed >= 0.9 * 32


def test_tiny_hunyuan_follows_the_prompts_colour_and_motion(hunyuan):
    followed = []
    for seed in range(12):
        colour, motion = list(shapes.COLOURS)[seed % 6], list(shapes.MOTIONS)[seed % 4]
        clip = (
            sample(hunyuan, Request(shapes.caption(colour, "circle", motion), seed=seed, steps=10), CPU)
            .pixels[0]
            .numpy()
        )
        followed.append((judge.colour_of(clip[4]) == colour, judge.motion_of(clip) == motion))
    assert np.mean(followed, axis=0).min() >= 0.9


def test_image_to_video_starts_from_the_image(hunyuan):
    for x, motion in ((18, "right"), (46, "left")):
        start = shapes.draw([shapes.Figure("circle", shapes.COLOURS["red"], x * 2, 50, 26)], (128, 128))
        request = Request(shapes.caption("red", "circle", motion), steps=10, start_image=start)
        clip = sample(hunyuan, request, CPU).pixels[0].numpy()
        assert np.allclose(np.argwhere(judge.ink(clip[0])).mean(axis=0), (25, x), atol=3)
        assert judge.motion_of(clip) == motion


def test_the_pixel_rules_tell_shapes_apart():
    def drawn(shape):
        return np.asarray(shapes.draw([shapes.Figure(shape, shapes.COLOURS["cyan"], 30, 34, 22)], (64, 64))) / 255

    assert [judge.is_ring(drawn(shape)) for shape in (*shapes.SHAPES, "ring")] == [False, False, False, True]
    assert not judge.is_ring(np.maximum(drawn("ring"), (np.arange(64) > 30)[:, None] * 0.9))
    assert (judge.colour_of(drawn("ring")), judge.colour_of(np.full((8, 8, 3), 0.93))) == ("cyan", None)


def test_the_schedule_is_diffusers():
    from diffusers import FlowMatchEulerDiscreteScheduler

    theirs = FlowMatchEulerDiscreteScheduler(shift=3.0)
    theirs.set_timesteps(sigmas=np.linspace(1, 1 / 30, 30))
    assert schedule.sigmas(30, 3.0) == pytest.approx(theirs.sigmas.tolist(), abs=1e-6)


def test_the_multistep_solver_is_second_order():
    """Data drawn from a normal distribution has a flow that is known in closed form."""

    def deviation(sigma):
        return math.hypot(sigma, (1 - sigma) * 0.5)

    def miss(solver, steps):
        sigmas = np.linspace(1, 0.2, steps + 1).tolist()

        def velocity(x, step):
            return x * (sigmas[step] - (1 - sigmas[step]) * 0.25) / deviation(sigmas[step]) ** 2

        return abs(solver(velocity, torch.ones(1, dtype=torch.float64), sigmas).item() - deviation(0.2))

    assert miss(solvers.euler, 40) / miss(solvers.euler, 80) == pytest.approx(2, rel=0.1)
    assert miss(solvers.dpmpp_2m, 40) / miss(solvers.dpmpp_2m, 80) == pytest.approx(4, rel=0.15)


def test_a_seed_repeats_and_a_batch_starts_with_its_single_sample(anima):
    state, request = torch.get_rng_state(), Request("a red square", seed=5, steps=3, width=80, height=48)
    single, batch = sample(anima, request, CPU), sample(anima, replace(request, batch=3), CPU)
    assert batch.pixels.shape == (3, 1, 48, 80, 3) and torch.equal(sample(anima, request, CPU).pixels, single.pixels)
    torch.testing.assert_close(batch.latent[:1], single.latent, atol=1e-4, rtol=0)
    assert not torch.allclose(batch.latent[0], batch.latent[1], atol=0.1) and torch.equal(torch.get_rng_state(), state)


def test_cfg_1_skips_the_negative_prompt(anima):
    assert [dit_calls(anima, Request("a red square", steps=3, cfg=cfg)) for cfg in (1, 4)] == [3, 6]
    guided = [
        sample(anima, Request("a red square", negative, steps=3), CPU).latent for negative in ("", "a red square")
    ]
    torch.testing.assert_close(guided[1], sample(anima, Request("a red square", steps=3, cfg=1), CPU).latent)
    assert not torch.equal(*guided)


def test_a_meanflow_file_is_given_the_next_timestep(tmp_path):
    tensors = hunyuan_tensors()
    tensors |= {
        key.replace("time_in", "time_r_in"): value.clone()
        for key, value in tensors.items()
        if key.startswith("time_in")
    }
    file, seen = saved(tensors, tmp_path / "dit.safetensors"), []
    assert (open_model(file).defaults.cfg, open_model(file).defaults.steps) == (1, 12)
    model = with_dit("tiny-hunyuan15", file)
    with model.use(["dit"], CPU) as loaded:
        loaded.nets["dit"].time_embed.time_proj_r.register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0].item())
        )
        sample(model, Request("a red circle", steps=3, cfg=1, shift=1), CPU)
    assert seen == pytest.approx([2000 / 3, 1000 / 3, 0])


@pytest.mark.parametrize("name", ["tiny-anima", "tiny-hunyuan15"])
def test_bf16_is_close_to_fp32(name):
    """At a timestep that bf16 itself cannot hold."""
    velocities = []
    for precision in ("bf16", "fp32"):
        model = open_model(name, precision=precision)
        shape = model.family.latent_shape(model.spec("vae"), model.defaults.frames, 64, 64)
        latent = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
        with model.use([*model.family.text_roles, *model.family.denoiser_roles], CPU) as loaded:
            denoiser = model.family.denoiser(loaded, Report())
            prepared = denoiser.prepare([model.family.encode_text(loaded, "a red circle")])
            velocities.append(denoiser(latent, torch.tensor([0.9901]), prepared))
    assert 0 < (velocities[0] - velocities[1]).norm() / velocities[1].norm() < 0.05


def test_non_finite_output_is_an_error_and_not_a_black_picture(tmp_path):
    tensors = anima_tensors()
    tensors["net.final_layer.linear.weight"][0, 0] = torch.nan
    with pytest.raises(KilnError, match="NaN or infinite"):
        sample(with_dit("tiny-anima", saved(tensors, tmp_path / "dit.safetensors")), Request("", steps=1), CPU)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 70}, "use 64 or 80"),
        ({"frames": 10}, "use 9 or 13"),
        ({"frames": 5}, "Anima makes pictures"),
        ({"steps": 0}, "steps is 0"),
        ({"cfg": math.nan}, "cfg is nan"),
        ({"solver": "heun"}, "choose one of euler"),
        ({"start_image": Image.new("RGB", (8, 8))}, "takes no start image"),
    ],
)
def test_bad_requests_are_refused_before_anything_loads(settings, message):
    model = open_model("tiny-anima")
    with pytest.raises(KilnError, match=message):
        sample(model, Request("", **settings), CPU)
    assert not any(component.loaded for component in model.components.values())


@pytest.mark.parametrize(
    ("picture", "given", "size"),
    [
        ((1080, 1920), {}, (720, 1280)),
        ((1920, 1080), {}, (1280, 720)),
        ((500, 500), {}, (960, 960)),
        ((1080, 1920), {"width": 288}, (288, 512)),
        ((1080, 1920), {"height": 512}, (288, 512)),
        ((1080, 1920), {"width": 640, "height": 320}, (640, 320)),
        ((5000, 1), {}, (1920, 480)),
    ],
)
def test_sides_that_are_left_open_follow_the_start_picture(hunyuan, picture, given, size):
    defaults = replace(hunyuan.defaults, width=1280, height=720)
    request = Request("", start_image=Image.new("RGB", picture), **given).filled(defaults)
    assert (request.width, request.height) == size


def test_a_portrait_start_picture_stays_whole_or_its_crop_is_reported(hunyuan):
    request = Request("a red circle", steps=1, cfg=1, frames=1, start_image=Image.new("RGB", (90, 150)))
    whole = sample(hunyuan, request, CPU)
    assert (
        whole.pixels.shape[2:4] == (80, 48)
        and "width 48, height 80" in whole.describe()
        and "crop" not in whole.describe()
    )
    cropped = sample(hunyuan, replace(request, width=80, height=48), CPU).describe()
    assert "cut 64% of it off the top and bottom: a size of 48x80 would keep its shape" in cropped


def test_each_step_gives_an_estimate_and_the_last_is_the_result(anima):
    estimates = []
    result = sample(anima, Request("a red circle", steps=3), CPU, on_estimate=estimates.append)
    assert len(estimates) == 3
    torch.testing.assert_close(anima.to_raw(estimates[-1]), result.latent)
