"""Each setting of the objective and the optimizer does what it says."""

import math
import random
import sys
from contextlib import contextmanager
from dataclasses import replace

import kit
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from framekiln.core.errors import KilnError
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.train import ADAPTERS, TrainSettings
from framekiln.core.train.loader import BatchLoader
from framekiln.core.train.objective import draw_levels, learning_rate, training_loss
from framekiln.core.train.run.folder import Run
from framekiln.core.train.trainer import Trainer


@contextmanager
def trainer_for(kiln, **settings):
    model = kiln.model
    settings = TrainSettings(rank=4, **settings).filled(model.defaults)
    adapter = kit.adapter_for(model, settings)
    with FamilyTrainable(model, kit.CPU).load(adapter, settings, silent, Report()) as network:
        yield Trainer(network, adapter, settings), BatchLoader(kiln.cache, settings, model.media, kit.CPU)


def applied_gradient(kiln, positions, warm=False, **settings):
    """What the optimizer is given for these batches. After a `warm` step no factor is zero."""
    seen = []
    with trainer_for(kiln, accumulation=len(positions), **settings) as (trainer, loader):
        if warm:
            trainer.train_step([loader.draw(9)])
        parameters = trainer.adapter.parameters.values()
        trainer.optimizer.register_step_pre_hook(lambda *_: seen.extend(p.grad.flatten().clone() for p in parameters))
        trainer.train_step(map(loader.draw, positions))
    return torch.cat(seen)


def loss_of(kiln, change=lambda batch: batch, sigma=0.3, weighting="none", position=0):
    with trainer_for(kiln) as (trainer, loader), torch.no_grad():
        draw = loader.draw(position)
        batch = change(draw.batch)
        return training_loss(trainer.network, batch, torch.tensor([sigma]), draw.generator(), weighting).item()


def test_the_loss_is_the_error_of_the_velocity_on_the_straight_path(kiln):
    with trainer_for(kiln) as (trainer, loader), torch.no_grad():
        draw, denoiser = loader.draw(0), trainer.network.denoiser
        clean = draw.batch.latents
        noise = torch.randn(clean.shape, generator=draw.generator())
        velocity = denoiser(0.7 * clean + 0.3 * noise, torch.tensor([0.3]), denoiser.prepare(draw.batch.conditions))
    assert loss_of(kiln) == pytest.approx(torch.nn.functional.mse_loss(velocity, noise - clean).item(), rel=1e-5)


@pytest.mark.parametrize(("weighting", "weight"), [("sigma_sqrt", 1 / 0.09), ("cosmap", 2 / (math.pi * 0.58))])
def test_loss_weightings(kiln, weighting, weight):
    assert loss_of(kiln, weighting=weighting) == pytest.approx(weight * loss_of(kiln), rel=1e-5)
    assert math.isfinite(loss_of(kiln, sigma=0.0, weighting=weighting))
    fixed = {"steps": 1, "min_timestep": 300, "max_timestep": 300}
    plain, weighted = kiln.train("plain", **fixed), kiln.train(loss_weighting=weighting, **fixed)
    assert weighted.of("step", "loss")[0] == pytest.approx(weight * plain.of("step", "loss")[0], rel=1e-5)


def test_accumulation_averages_the_batches(kiln):
    single = [applied_gradient(kiln, [position], max_grad_norm=0) for position in (0, 1)]
    assert not torch.allclose(*single)
    torch.testing.assert_close(applied_gradient(kiln, [0, 1], max_grad_norm=0), sum(single) / 2)


def test_clipping_shortens_the_gradient_and_keeps_its_direction(kiln):
    free = applied_gradient(kiln, [0], max_grad_norm=0)
    clipped = applied_gradient(kiln, [0], max_grad_norm=free.norm().item() / 4)
    torch.testing.assert_close(clipped, free / 4)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_checkpointing_gives_the_same_gradients(kiln, adapter):
    on, off = (applied_gradient(kiln, [0], True, adapter=adapter, gradient_checkpointing=b) for b in (True, False))
    assert on.count_nonzero() > 0.99 * len(on)
    torch.testing.assert_close(on, off)


def test_checkpointing_does_not_recompute_a_block_s_last_product(kiln, monkeypatch):
    finished, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda own, x: (forward(own, x), finished.append(own))[0])
    with trainer_for(kiln, gradient_checkpointing=True) as (trainer, loader):
        ff = trainer.network.denoiser.loaded.nets["dit"].transformer_blocks[1].ff.net
        trainer.train_step([loader.draw(0)])
    assert (finished.count(ff[0].proj), finished.count(ff[2])) == (2, 1)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_schedules_follow_the_warm_up(schedule, factors):
    settings = TrainSettings(steps=6, learning_rate=1.0, warmup_steps=2, schedule=schedule)
    assert [learning_rate(settings, step) for step in range(6)] == pytest.approx([0.5, 1, *factors], rel=1e-5)


def test_the_scheduled_rate_and_the_decay_reach_the_weights(kiln):
    """Adam's first step moves a weight by the rate. `down` has no gradient yet, so only the decay moves it."""
    settings = {"steps": 1, "learning_rate": 0.01, "warmup_steps": 4}
    free, decayed = (kiln.train(str(decay), weight_decay=decay, **settings).tensors for decay in (0, 2))
    module = "lora_unet_blocks_5_mlp_layer2"
    assert free[f"{module}.lora_up.weight"].abs().max() == pytest.approx(0.0025, rel=1e-3)
    torch.testing.assert_close(decayed[f"{module}.lora_down.weight"], free[f"{module}.lora_down.weight"] * 0.995)


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_caption_dropout_trains_on_the_empty_caption(kiln, rate):
    loader, empty = (
        BatchLoader(kiln.cache, TrainSettings(caption_dropout=rate), kiln.model.media, kit.CPU),
        kiln.cache.empty_text,
    )
    ids = kiln.cache.store.read(empty)["t5_ids"]
    dropped = sum(torch.equal(loader.draw(n).batch.conditions[0]["t5_ids"], ids) for n in range(300))
    assert abs(dropped - 300 * rate) <= 4 * math.sqrt(300 * rate * (1 - rate))
    assert not any(torch.equal(draw.batch.conditions[0]["t5_ids"], ids) for draw in loader.validation())


def test_an_epoch_holds_every_item_once_and_none_that_is_held_out(kiln):
    loader = BatchLoader(kiln.cache, TrainSettings(), kiln.model.media, kit.CPU)
    epochs = [[loader.draw(5 * epoch + n).batch.paths[0] for n in range(5)] for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == sorted(i.path for i in kiln.cache.dataset.items if not i.validation)
    )


def test_an_alpha_mask_takes_the_clear_part_out_of_the_loss(kiln, tmp_path):
    source = kit.pictures(tmp_path / "masked", 1, (32, 32))
    picture = Image.open(source / "0.png").convert("RGBA")
    picture.paste((0, 0, 0, 0), (0, 0, 16, 32))
    picture.save(source / "0.png")
    masked = kiln.on(source, resolution=32, alpha_mask=True)
    right = torch.tensor([0.0, 0, 1, 1]).expand(1, 1, 1, 4, 4)
    halves = [loss_of(masked, lambda batch, w=w: replace(batch, weights=w)) for w in (right, 1 - right, right * 0 + 1)]
    assert loss_of(masked) == halves[0] and halves[0] + halves[1] == pytest.approx(halves[2], rel=1e-5)
    assert min(halves) > 0


def test_regularisation_pictures_weigh_what_the_config_says(kiln, tmp_path):
    kit.pictures(tmp_path / "main", 1, (32, 32)), kit.pictures(tmp_path / "prior", 1, (32, 32))
    subsets = '[[datasets.subsets]]\nimage_dir = "main"\n[[datasets.subsets]]\nimage_dir = "prior"\nis_reg = true\n'
    losses = []
    for weight in (1.0, 0.25):
        head = f'[general]\ncaption_extension = ".txt"\n[[datasets]]\nresolution = 32\nprior_loss_weight = {weight}\n'
        (tmp_path / "config.toml").write_text(head + subsets)
        weighted = kiln.on(tmp_path / "config.toml")
        losses.append([loss_of(weighted, position=position) for position in (0, 1)])
    assert sorted(b / a for a, b in zip(*losses, strict=True)) == pytest.approx([0.25, 1])


def shift(t, s):
    return s * t / (1 + (s - 1) * t)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def mode_curve(u):
    return 1 - (1 - u - 1.29 * (math.cos(math.pi * u / 2) ** 2 - 1 + u))


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"timestep_sampling": "uniform"}, lambda r: r.random()),
        ({"timestep_sampling": "sigmoid", "timestep_scale": 2}, lambda r: sigmoid(2 * r.gauss())),
        ({}, lambda r: shift(sigmoid(r.gauss()), 3)),
        ({"timestep_sampling": "flux_shift"}, lambda r: shift(sigmoid(r.gauss()), math.exp(1.15))),
        ({"timestep_sampling": "sigma"}, lambda r: shift(r.random(), 3)),
        ({"timestep_sampling": "logit_normal", "timestep_mean": 1}, lambda r: shift(1 - sigmoid(r.gauss(1, 1)), 3)),
        ({"timestep_sampling": "mode"}, lambda r: shift(mode_curve(r.random()), 3)),
        ({"timestep_sampling": "logsnr", "timestep_mean": -2}, lambda r: sigmoid(-r.gauss(-2, 1) / 2)),
        ({"timestep_sampling": "uniform", "min_timestep": 200, "max_timestep": 600}, lambda r: r.uniform(0.2, 0.6)),
    ],
)
def test_timestep_modes_have_their_distributions(settings, reference):
    count, rng = 20_000, random.Random(0)
    ours = draw_levels(count, TrainSettings(timestep_shift=3, **settings), torch.Generator().manual_seed(0), 4096)
    theirs = torch.tensor([reference(rng) for _ in range(count)])
    gap = max(
        abs((ours < level).float().mean() - (theirs < level).float().mean()) for level in torch.linspace(0, 1, 50)
    )
    assert gap < 1.95 * math.sqrt(2 / count), "Kolmogorov-Smirnov, at one in a thousand"


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_bf16_follows_fp32_and_keeps_the_adapter_in_fp32(kiln, adapter):
    settings = {"steps": 2, "adapter": adapter, "gradient_checkpointing": True, "blocks": "5"}
    halved = replace(kiln, model=replace(kiln.model, precision="bf16"))
    low, full = halved.train("low", preview_prompts=("a ring",), preview_steps=1, **settings), kiln.train(**settings)
    assert low.report.engaged["precision"].startswith("bf16") and len(low.of("preview")) == 2
    assert {value.dtype for value in low.tensors.values()} == {torch.float32}
    assert full.of("step", "loss") != low.of("step", "loss") == pytest.approx(full.of("step", "loss"), rel=0.05)


@pytest.mark.parametrize(
    "settings",
    [{}, {"adapter": "lokr"}, {"adapter": "loha"}, {"optimizer": "muon"}, {"optimizer": "schedulefree"}],
    ids=str,
)
def test_the_default_rate_lowers_the_held_out_loss(kiln, settings):
    pytest.importorskip("schedulefree" if "schedulefree" in settings.values() else "torch")
    before, after = kiln.train(steps=10, **settings).of("validation", "validation_loss")
    assert after < before


def test_prodigy_starts_at_rate_one_and_finds_its_step_size(kiln):
    pytest.importorskip("prodigyopt")
    trained = kiln.train(steps=40, optimizer="prodigy", blocks="5")
    rates = trained.of("step", "learning_rate")
    assert trained.report.engaged["optimizer"] == "prodigy at 1" and rates[0] == 1e-6 and rates[-1] > 2 * rates[0]


def test_schedule_free_saves_and_validates_its_evaluation_weights(kiln):
    pytest.importorskip("schedulefree")
    with trainer_for(kiln, optimizer="schedulefree", gradient_checkpointing=False) as (trainer, loader):
        for position in range(3):
            trainer.train_step([loader.draw(position)])
        training = trainer.adapter.export()
        trainer.optimizer.eval()
        averaged = trainer.adapter.export()
    trained = kiln.train(optimizer="schedulefree", save_every=1)
    assert all(torch.equal(value, averaged[key]) for key, value in trained.tensors.items())
    assert not all(torch.equal(value, training[key]) for key, value in averaged.items())
    with trainer_for(replace(kiln, model=kiln.model.with_lora(trained.run.lora))) as (trainer, loader):
        assert trainer.validate(loader.validation()) == pytest.approx(trained.of("validation", "validation_loss")[-1])


def test_a_missing_optimizer_says_what_to_install(kiln, monkeypatch):
    monkeypatch.setitem(sys.modules, "prodigyopt", None)
    with pytest.raises(KilnError, match=r"pip install --upgrade prodigyopt"):
        kiln.train(optimizer="prodigy")
    assert not (kiln.folder / "run").exists()


def poisoned(kiln, source, count):
    """Finite latents so large that the loss overflows."""
    kiln = kiln.on(source, resolution=32)
    for entry in kiln.cache.entries[:count]:
        kiln.cache.store.write(entry.latents[0], {"latent": torch.full((16, 1, 4, 4), 1e30)})
    return kiln


def test_a_non_finite_step_is_skipped_and_its_item_named(kiln, source):
    trained = poisoned(kiln, source, 1).train(steps=7, save_every=1)
    (skipped,) = trained.of("skipped")
    assert skipped["items"] == ["0.png"] and any("0.png" in note for note in trained.report.notes)
    assert len(trained.of("step")) == 6 and all(value.isfinite().all() for value in trained.tensors.values())
    before, after = (load_file(trained.run.checkpoint(skipped["step"] - back)) for back in (1, 0))
    assert all(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("save_every", [0, 2])
def test_several_in_a_row_stop_the_run_however_often_it_is_started(kiln, source, save_every):
    kiln = poisoned(kiln, source, 7)
    for _ in range(3):
        with pytest.raises(KilnError, match=r"not finite for 5 steps in a row, up to step 5 on \d\.png"):
            kiln.train(steps=8, save_every=save_every)
    assert Run(kiln.folder / "run").events()[-1]["outcome"] == "failed"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"learning_rate": math.nan}, "learning_rate is nan"),
        ({"optimizer": "lion"}, "optimizer is 'lion': choose one of adamw"),
        ({"optimizer": "schedulefree", "schedule": "cosine"}, "choose constant"),
        ({"min_timestep": 700, "max_timestep": 600}, "min_timestep is 700"),
        ({"blocks": "3-1"}, "blocks holds '3-1'"),
        ({"blocks": "0-6"}, "from 0 to 5"),
        ({"layers": "attn, conv"}, "'conv' .* self_attn_q_proj"),
        ({"task": "image-to-video"}, "not built for the task image-to-video"),
        ({"preview_prompts": ("a",), "preview_width": 70}, "For the preview 'a', width is 70"),
        ({"preview_prompts": ("a", "b --h 70")}, "For the preview 'b --h 70', height is 70"),
        ({"preview_prompts": ("--w 64 a ring",)}, "--w is '64 a ring': give a whole number"),
        ({"preview_prompts": ("a --l nan",)}, "cfg is nan"),
        ({"preview_prompts": ("a --d",)}, "--d is '': give a whole number"),
        ({"preview_prompts": ("a --s 2 --S 3",)}, "--s is given twice"),
        ({"preview_prompts": ("a --f 5",)}, "makes pictures, but a preview prompt has --f 5"),
        ({"preview_prompts": ("a",), "preview_frames": 5}, "Anima makes pictures"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(kiln, settings, words):
    with pytest.raises(KilnError, match=words):
        kiln.train(**settings)
    assert not (kiln.folder / "run").exists()
