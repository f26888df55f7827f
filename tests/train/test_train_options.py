"""EMA, epochs, restarts and optimizer arguments."""

from dataclasses import replace

import kit
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from framekiln.core.errors import KilnError
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.pipeline.training import Uncached, train_lora
from framekiln.core.settings.optimizer_args import normal_form, parse_arguments
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.objective import learning_rate
from framekiln.core.train.plan import plan_run
from framekiln.core.weights.checkpoint import Checkpoint

SMALL = {"blocks": "5", "learning_rate": 0.01}


def metadata(trained):
    return Checkpoint.open(trained.run.lora).metadata


def test_the_average_warms_up_from_the_start_file_and_leaves_training_alone(kiln):
    start = kiln.train("start", **SMALL)
    settings = SMALL | {"steps": 5, "save_every": 1, "start_from": start.run.lora}
    plain, averaged = kiln.train("plain", **settings), kiln.train(ema_decay=0.3, **settings)
    assert averaged.of("step", "loss") == plain.of("step", "loss") and "EMA" in averaged.report.engaged
    expected = start.tensors
    for step, decay in enumerate([2 / 11, 3 / 12, 0.3, 0.3, 0.3], 1):
        weights = load_file(plain.run.checkpoint(step))
        expected = {key: decay * expected[key] + (1 - decay) * weights[key] for key in weights}
        torch.testing.assert_close(load_file(averaged.run.checkpoint(step)), expected)
    assert averaged.distance(plain) > 1e-3 and metadata(averaged)["framekiln.ema_decay"] == "0.3"


@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_validation_best_and_previews_show_the_average(kiln, adapter):
    settings = {"blocks": "5", "preview_prompts": ("a red ring",), "preview_steps": 1}
    trained = kiln.train(ema_decay=0.99, adapter=adapter, learning_rate=0.03, **settings)
    applied = replace(kiln, model=kiln.model.with_lora(trained.run.lora)).train("applied", steps=1, **settings)
    losses = applied.of("validation", "validation_loss")[0], trained.of("validation", "validation_loss")[-1]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    torch.testing.assert_close(load_file(trained.run.best), trained.tensors, atol=0, rtol=0)
    files = applied.run.preview(0, 0, ".png"), trained.run.preview(3, 0, ".png"), trained.run.preview(0, 0, ".png")
    file, shown, base = (torch.tensor(list(Image.open(file).tobytes())) for file in files)
    assert (shown - file).abs().max() <= 1 < (shown - base).abs().max()


def test_a_run_with_all_of_them_resumes_exactly(kiln):
    settings = SMALL | {"epochs": 2, "accumulation": 2, "adapter": "dora", "ema_decay": 0.9, "save_every": 2}
    settings |= {"schedule": "cosine_with_restarts", "schedule_cycles": 2, "cut_below": 300, "cut_above": 900}
    whole = kiln.train("whole/run", optimizer_args="betas=0.8,0.9 amsgrad=True", **settings)
    for step in (1, 4):
        kiln.cancel(at=step, calls=2, optimizer_args="amsgrad=True betas=(0.8, 0.9)", **settings)
    pieces = kiln.train(optimizer_args='"betas=.8,.9" "amsgrad=true"', **settings)
    assert pieces.run.lora.read_bytes() == whole.run.lora.read_bytes()
    assert pieces.of("step", "loss") == whole.of("step", "loss")
    assert whole.of("step", "learning_rate") == pytest.approx([0.01, 0.0075, 0.0025] * 2)
    assert metadata(whole).items() >= {
        ("ss_num_epochs", "2"),
        ("ss_num_batches_per_epoch", "5"),
        ("ss_max_train_steps", "6"),
        ("ss_lr_scheduler", "cosine_with_restarts"),
        ("ss_optimizer", "adamw(amsgrad=True,betas=(0.8, 0.9))"),
        ("framekiln.cut_above", "900"),
    }
    with pytest.raises(KilnError, match=r"optimizer_args amsgrad=True betas=\(0.8,0.9\) \(now unset\) and ema_decay"):
        kiln.train(**settings | {"ema_decay": 0})


@pytest.mark.parametrize(("ranks", "accumulation", "steps"), [(1, 1, 15), (1, 2, 9), (2, 2, 6), (4, 2, 3)])
def test_epochs_come_to_kohyas_steps(kiln, ranks, accumulation, steps):
    plan = plan_run(FamilyTrainable(kiln.model, kit.CPU), TrainSettings(epochs=3, accumulation=accumulation), ranks)
    assert plan.counted(kiln.cache).settings.steps == steps


def test_epochs_win_over_steps_and_raising_them_trains_on(kiln):
    first = kiln.train(epochs=1, steps=100, **SMALL)
    assert first.of("start", "steps") == [5] and "5 steps" in first.report.engaged["epochs"]
    assert "raise the epochs" in kiln.train(epochs=1, steps=200, **SMALL).report.notes[0]
    assert kiln.train(epochs=2, **SMALL).distance(kiln.train("whole", steps=10, **SMALL)) == 0
    with pytest.raises(KilnError, match="50,000,000 steps, more than"):
        kiln.train("long", epochs=10_000_000)


def test_the_command_takes_epochs_in_place_of_steps(source, tmp_path, capsys):
    args = ["train", source, "--model", "tiny-anima", "--resolution", 32, "--cache-dir", tmp_path / "cache"]
    args += ["--run", tmp_path / "run", "--blocks", 5, "--batch-size", 4]
    assert "--steps or --epochs" in kit.command(capsys, *args, status=2)
    assert kit.command(capsys, *args, "--epochs", 2)["steps"] == 4


@pytest.mark.parametrize(("steps", "cycles"), [(20, 1), (20, 4), (37, 3)])
def test_restarts_are_those_of_diffusers(steps, cycles):
    from diffusers.optimization import get_cosine_with_hard_restarts_schedule_with_warmup as schedule

    factor = schedule(torch.optim.SGD([torch.zeros(1)], lr=1), 4, steps, cycles).lr_lambdas[0]
    settings = TrainSettings(steps, learning_rate=1, warmup_steps=4, schedule="cosine_with_restarts")
    ours = [learning_rate(replace(settings, schedule_cycles=cycles), step) for step in range(4, steps)]
    assert ours == pytest.approx([factor(step) for step in range(4, steps)])


def test_settings_that_do_nothing_are_named(kiln):
    report = kiln.train(steps=1, blocks="5", schedule_cycles=2, preservation_weight=2).report
    assert {"schedule_cycles", "output preservation"} <= report.not_engaged.keys()


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("", {}),
        ("betas=0.9,0.99 eps=1e-8", {"betas": (0.9, 0.99), "eps": 1e-8}),
        ("eps = 1e-8,\nbetas=[0.9, 0.99],", {"betas": (0.9, 0.99), "eps": 1e-8}),
        ('"decouple=True" "beta3=None"', {"decouple": True, "beta3": None}),
        ("adjust_lr_fn='original' ns_steps=3", {"adjust_lr_fn": "original", "ns_steps": 3}),
    ],
)
def test_arguments_are_read_in_kohyas_spellings(text, arguments):
    assert parse_arguments(text) == parse_arguments(normal_form(text)) == arguments


def test_arguments_reach_the_optimizer(kiln):
    settings = SMALL | {"steps": 2}
    decayed = kiln.train("setting", weight_decay=2, **settings)
    assert kiln.train("argument", optimizer_args="weight_decay=2", **settings).distance(decayed) == 0
    assert kiln.train("betas", weight_decay=2, optimizer_args="betas=0,0.5", **settings).distance(decayed) > 1e-3


@pytest.mark.parametrize(("optimizer", "text"), [("prodigy", "d0=1e-3 d_coef=2"), ("schedulefree", "betas=0.5,0.9")])
def test_other_libraries_take_their_own_arguments(kiln, optimizer, text):
    pytest.importorskip({"prodigy": "prodigyopt"}.get(optimizer, optimizer))
    settings = {"optimizer": optimizer, "blocks": "5"}
    assert kiln.train(optimizer_args=text, **settings).distance(kiln.train("usual", **settings)) > 1e-5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer_args": "beta=0.9"}, "has beta, but adamw takes amsgrad, betas, eps, weight_decay:"),
        ({"optimizer_args": "lr=1"}, "set learning_rate instead"),
        ({"optimizer_args": "betas=0.9"}, "give 2 numbers, such as 0.9,0.999 .adamw takes amsgrad"),
        ({"optimizer_args": "betas=0.9,1"}, "from 0 to below 1"),
        ({"optimizer_args": "amsgrad=no"}, "give True or False"),
        ({"optimizer_args": "eps=small"}, "give a number"),
        ({"optimizer_args": "eps=1e999"}, "give a number"),
        ({"optimizer_args": "eps=0"}, "cannot step with eps=0 .the weights become NaN"),
        ({"optimizer_args": "eps=abs(1)"}, r"gives eps as 'abs\(1\)'"),
        ({"optimizer_args": "eps=1 eps=2"}, "eps twice"),
        ({"optimizer_args": "amsgrad"}, "no name=value"),
        ({"optimizer_args": "'eps=1"}, "unclosed quote"),
        ({"optimizer_args": "weight_decay=0.1", "weight_decay": 0.2}, "give only one"),
        ({"optimizer_args": "adjust_lr_fn=other", "optimizer": "muon"}, "muon cannot step with .* not supported"),
        ({"ema_decay": 0.99, "optimizer": "schedulefree"}, "already saves an average"),
        ({"cut_below": 900, "timestep_scale": 0.01}, "never draws a timestep from 900 to 1000"),
    ],
)
def test_what_is_unfit_is_refused_before_the_dataset_is_read(kiln, settings, words):
    data = Uncached(lambda: pytest.fail("the dataset was read"), kiln.folder / "cache")
    with pytest.raises(KilnError, match=words):
        train_lora(FamilyTrainable(kiln.model, kit.CPU), data, TrainSettings(**settings), kiln.folder / "run")
