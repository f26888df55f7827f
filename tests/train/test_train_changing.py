"""Changing one's mind: a run goes on with other settings or data, is forked, or is steered while it runs."""

import json
import re
import shutil
from pathlib import Path

import kit
import pytest
import torch
from safetensors.torch import load_file

from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.pipeline.training import train_lora
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.loader import BatchLoader
from framekiln.core.train.objective import training_loss
from framekiln.core.train.run.folder import Run
from framekiln.core.train.run.plot import loss_plot
from framekiln.core.train.steering import Steering

from .conftest import Cancelled
from .studio import as_released, claimed_best, contents, step_of

ONE_BLOCK = {"rank": 4, "blocks": "5", "gradient_checkpointing": False}


def marks(run):
    return [event for event in run.events() if event["event"] == "change"]


def logged(run, kind, field="step"):
    return [event[field] for event in run.events() if event["event"] == kind]


def said(trained):
    return " ".join(trained.report.notes)


def same_lora(one, other):
    own, others = load_file(one), load_file(other)
    return own.keys() == others.keys() and all(torch.equal(own[key], others[key]) for key in own)


def cancel_at(step):
    def cancel(run, event):
        if (event["event"], event["step"]) == ("step", step):
            raise Cancelled

    return cancel


def plain_loop(model, stretches):
    """PyTorch's AdamW over stretches of (cache, steps, rate, decay), with none of the trainer or the run folder."""
    settings = TrainSettings(**ONE_BLOCK).filled(model.defaults)
    adapter, step = kit.adapter_for(model, settings), 0
    optimizer = torch.optim.AdamW(adapter.parameters.values(), fused=True)
    with FamilyTrainable(model, kit.CPU).load(adapter, settings, silent, Report()) as network:
        for cache, steps, rate, decay in stretches:
            optimizer.param_groups[0].update(lr=rate, weight_decay=decay)
            for _ in range(steps):
                draw = BatchLoader(cache, settings, model.media, kit.CPU).draw(step)
                noise = draw.noise
                optimizer.zero_grad()
                training_loss(network, draw.batch, noise.levels, noise.generator(), "none", noise.values).backward()
                torch.nn.utils.clip_grad_norm_(adapter.parameters.values(), 1.0)
                optimizer.step()
                step += 1
        return adapter.export()


def test_a_run_continued_with_changes_equals_a_plain_loop_that_makes_them_at_those_steps(kiln, source):
    for caption in source.glob("*.txt"):
        caption.write_text("a blue square")
    edited, settings = kiln.on(source, resolution=32, validation_split=0.3), ONE_BLOCK | {"on_change": "continue"}
    kiln.train(steps=2, learning_rate=0.01, **settings)
    kiln.train(steps=4, learning_rate=0.002, **settings)
    trained = edited.train(steps=6, learning_rate=0.002, weight_decay=0.5, **settings)

    stretches = [(kiln.cache, 2, 0.01, 0.01), (kiln.cache, 2, 0.002, 0.01), (edited.cache, 2, 0.002, 0.5)]
    expected = plain_loop(kiln.model, stretches)
    assert expected.keys() == trained.tensors.keys()
    assert all(torch.equal(trained.tensors[key], value) for key, value in expected.items())
    assert trained.of("step", "learning_rate") == [0.01] * 2 + [0.002] * 4
    assert [(mark["step"], mark["settings"], mark["data"]) for mark in trained.of("change")] == [
        (2, {"learning_rate": [0.01, 0.002]}, False),
        (4, {"weight_decay": [0.01, 0.5]}, True),
    ]
    unmarked = [event for event in trained.run.events() if event["event"] != "change"]
    assert loss_plot(trained.run.events()).tobytes() != loss_plot(unmarked).tobytes()
    assert trained.events[0] == trained.of("change")[1] and trained.events[0]["message"] in trained.report.notes


@pytest.mark.parametrize("change", [{"learning_rate": 0.005, "ema_decay": 0.9}, {"data": "other"}])
def test_killed_before_any_rename_after_a_change_it_ends_with_the_same_bits(studio, monkeypatch, change):
    settings = {"save_every": 2, "keep_last": 1, "on_change": "continue"}
    before = studio.train(**settings).run.lora.read_bytes()
    for caption in (studio.folder / studio.other_data()).glob("*.txt"):
        caption.write_text("a cat")
    settings |= change | {"steps": 6}
    replace, copies = Path.replace, []

    def copy_first(partial, target):
        if (folder := studio.folder / "run") in target.parents:
            copies.append(shutil.copytree(folder, studio.folder / f"{len(copies)}/run"))
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        whole = studio.train(**settings)
    assert len(copies) > 10
    for folder in copies:
        trained = studio.train(folder, **settings)
        run = trained.run
        assert run.lora.read_bytes() == whole.run.lora.read_bytes(), folder
        assert [mark["step"] for mark in marks(run)] == [3] and run.checkpoint(3).read_bytes() == before, folder
        assert logged(run, "step", "loss") == logged(whole.run, "step", "loss"), folder
        assert claimed_best(trained) == claimed_best(whole), folder


@pytest.mark.parametrize(
    "change",
    [
        {"schedule": "cosine"},
        {"warmup_steps": 5},
        {"accumulation": 2},
        {"seed": 1},
        {"ema_decay": 0},
        {"cut_below": 500},
    ],
)
def test_each_change_takes_effect_from_its_step_on(studio, change):
    settings = {"ema_decay": 0.9, "on_change": "continue"}
    plain = studio.train("plain", steps=5, **settings).run
    studio.train(**settings)
    run = studio.train(steps=5, **settings | change).run
    assert logged(run, "step", "loss")[:3] == logged(plain, "step", "loss")[:3] and not same_lora(run.lora, plain.lora)
    assert [list(mark["settings"]) for mark in marks(run)] == [list(change)]


def test_a_refusal_names_the_file_and_the_choices_and_changes_nothing(studio):
    run = studio.train().run
    before, pictures = contents(run.folder), studio.folder / "pictures"
    (pictures / "1.txt").write_text("a dog")
    shutil.copy(kit.pictures(studio.folder / "spare", 9, (32, 32)) / "8.png", pictures / "2.png")
    files = r"learning_rate 0.02 \(now 0.01\) and other data \(changed in picture: 2.png; changed in caption: 1.png"
    for settings, words in [
        ({"steps": 4}, rf"{files}.*set on_change to continue .* or to fork"),
        ({"steps": 4, "rank": 2, "on_change": "continue"}, r"cannot continue after a change of rank or alpha: .* fork"),
        ({"steps": 4, "layers": "lin", "on_change": "continue"}, "cannot continue after a change of layers"),
        ({"on_change": "continue"}, "reached step 3 with learning_rate .*raise the steps"),
    ]:
        with pytest.raises(KilnError, match=words):
            studio.train(learning_rate=0.01, **settings)
    assert contents(run.folder) == before


def test_another_base_model_cannot_continue(kiln):
    run = kiln.train(steps=1, blocks="5").run
    other = type(kiln)(kiln.model.with_lora(run.lora), kiln.cache, kiln.folder)
    with pytest.raises(KilnError, match="cannot continue after a change of the base model"):
        other.train(blocks="5", on_change="continue")


def test_the_best_starts_anew_only_if_validation_measures_something_else(studio, scripted):
    first = studio.train()
    best, (held_out, *_) = first.run.best.read_bytes(), (e.item.path for e in first.cache.entries if e.item.validation)
    assert claimed_best(studio.train(steps=4, learning_rate=0.01, on_change="continue")) == [2]
    held_out.with_suffix(".txt").write_text("a dog")
    trained = studio.train(steps=5, learning_rate=0.01, on_change="continue")
    assert claimed_best(trained) == [step_of(trained.run.best)] == [4]
    assert (trained.run.folder / "best-001.safetensors").read_bytes() == best and "best-001" in said(trained)
    trained.run.best_file.unlink()
    assert claimed_best(studio.train(steps=5, learning_rate=0.01)) == [4]


@pytest.mark.parametrize("change", [{"learning_rate": 0.01}, {"rank": 2}])
def test_a_fork_is_the_run_that_would_have_been_and_leaves_the_earlier_one_alone(studio, change):
    run = studio.train().run
    before = contents(run.folder)
    fork = studio.train(fork=True, **change)
    assert fork.run.folder.name == "run-2" and same_lora(fork.run.lora, studio.train("own", **change).run.lora)
    assert re.match(rf"run was trained with {next(iter(change))} .* so this run is run-2", said(fork))
    assert ("cannot continue" in said(fork)) == ("rank" in change) != ("on_change set to continue" in said(fork))
    assert [(mark["step"], mark["run"]) for mark in marks(fork.run)] == [(0, "run")]
    assert "Continued from step 3." in said(studio.train(fork=True, steps=4, **change))
    assert contents(run.folder) == before and studio.train(fork=True).run == run
    assert run.identity() != fork.run.identity()


def train_anima(kiln, name, **settings):
    model = FamilyTrainable(kiln.model, kit.CPU)
    return train_lora(model, kiln.cache, TrainSettings(**ONE_BLOCK | settings), kiln.folder / name)


def test_a_fork_from_a_checkpoint_goes_on_from_its_step(kiln):
    settings = {"steps": 4, "save_every": 2, "learning_rate": 0.01}
    run = train_anima(kiln, "run", **settings).run
    before = contents(run.folder)

    early = train_anima(kiln, "run", fork_from=run.checkpoint(2), **settings)
    assert early.run.folder.name == "run-2" and "a fresh optimizer" in said(early)
    assert same_lora(early.run.checkpoint(2), run.checkpoint(2)) and not same_lora(early.run.lora, run.lora)
    assert logged(early.run, "step", "loss")[:3] == logged(run, "step", "loss")[:3]
    assert logged(early.run, "step") == [1, 2, 3, 4] and logged(early.run, "validation") == [0, 2, 4]
    assert train_anima(kiln, "run", fork_from=run.checkpoint(2), **settings).run == early.run

    settings |= {"steps": 5, "learning_rate": 0.002}
    late = train_anima(kiln, "run", fork_from=run.lora, **settings)
    assert late.run.folder.name == "run-3" and "optimizer state" in said(late) and contents(run.folder) == before
    assert same_lora(late.run.lora, train_anima(kiln, "run", on_change="continue", **settings).run.lora)

    again = train_anima(kiln, "again", fork_from=run.checkpoint(4), **settings)
    assert "was trained with learning_rate 0.01 (now 0.002)" in said(again), "as the run was at that step"

    with pytest.raises(KilnError, match="reached step 4, and the run is to end at step 3"):
        train_anima(kiln, "short", steps=3, fork_from=run.checkpoint(4))
    with pytest.raises(KilnError, match="not a checkpoint in a run's folder: give it as start_from"):
        train_anima(kiln, "loose", fork_from=Path(shutil.copy(run.lora, kiln.folder)))
    started = train_anima(kiln, "started", steps=1, start_from=run.checkpoint(2))
    assert "Started from run/checkpoints/step-000002.safetensors." in started.report.notes


def test_a_fork_takes_apart_the_layers_that_the_host_fuses(tmp_path):
    model = open_model("tiny-hunyuan15")
    cache = kit.cached(model, kit.pictures(tmp_path / "pictures", 2, (32, 32)), tmp_path / "cache", resolution=32)
    settings = {"steps": 2, "save_every": 1, "rank": 2, "alpha": 2, "blocks": "0", "layers": "attn_qkv"}

    def train(**more):
        return train_lora(
            FamilyTrainable(model, kit.CPU), cache, TrainSettings(**settings | more), tmp_path / "run"
        ).run

    run = train()
    assert same_lora(train(fork_from=run.checkpoint(1)).checkpoint(1), run.checkpoint(1))


def test_a_name_continues_the_run_that_was_meant(studio):
    def node(on_change, **settings):
        return studio.train(on_change=on_change, in_series=True, **settings).run.folder.name

    node("fork")
    with pytest.raises(Cancelled):
        node("fork", steps=5, learning_rate=0.01, on_event=cancel_at(1))
    assert node("continue", steps=5, learning_rate=0.01) == "run", "the fork was a false start"
    other = {"data": studio.other_data()}
    assert node("fork", **other) == node("continue", steps=4, **other) == "run-3"
    assert node("continue", steps=5, seed=1, **other) == node("refuse", steps=6, seed=1, **other) == "run-3"
    assert studio.train(on_change="continue", steps=6, seed=1, **other).run.folder.name == "run", "a folder is itself"


def test_with_the_first_run_deleted_its_fork_goes_on_or_is_named(studio):
    first = studio.train().run
    identity = first.identity()
    studio.train(fork=True, seed=1)
    shutil.rmtree(first.folder)
    assert "Continued from step 3." in said(studio.train(fork=True, seed=1, steps=4))
    anew = studio.train(fork=True)
    assert anew.run == first and "run-2 was trained with seed 1 (now 0)" in said(anew)
    assert first.identity() not in (None, identity)


def test_a_released_run_keeps_its_identity(studio):
    run = as_released(studio.train().run)
    identity = run.identity()
    studio.train(steps=4, seed=1, on_change="continue")
    assert run.identity() == identity == json.loads(run.settings_file.read_bytes())["id"]
    assert Run(studio.folder / "pictures").identity() is None


@pytest.mark.parametrize("history", [{"changes": [{"step": 1}]}, {"changes": 3}, {"origin": 1}, {"finished_at": "2"}])
def test_a_damaged_history_is_named(studio, history):
    file = studio.train().run.settings_file
    file.write_text(json.dumps(json.loads(file.read_bytes()) | history))
    with pytest.raises(KilnError, match=r"settings\.json is damaged"):
        studio.train(steps=4)


def test_a_finished_run_previews_again_what_has_changed(studio):
    def previews(**settings):
        made = []
        run = studio.train(save_every=0, on_event=lambda run, event: made.append(event), **settings).run
        listed = [event["prompt"] for event in run.events() if (event["event"], event["step"]) == ("preview", 3)]
        return [event["prompt"] for event in made if (event["event"], event["step"]) == ("preview", 3)], listed

    assert previews(preview_prompts=("a", "b", "c")) == (["a", "b", "c"],) * 2
    assert previews(preview_prompts=("a", "d")) == (["d"], ["a", "d"])
    assert previews(preview_prompts=("a", "d")) == ([], ["a", "d"])
    for change in ({"preview_width": 48}, {"preview_cfg": 3.0}):
        assert previews(preview_prompts=("a", "d"), **change) == (["a", "d"],) * 2


def steered(studio, actions, **settings):
    """`actions` are asked for when their step is logged."""
    steering = Steering()

    def ask(run, event):
        if event["event"] == "step" and event["step"] in actions:
            steering.ask(run.identity(), actions[event["step"]])

    return studio.train(steering=steering, on_event=ask, **settings), steering


def test_saving_and_previewing_now_change_nothing_that_is_learnt(studio):
    settings = {"steps": 7, "save_every": 3, "keep_last": 1, "preview_every": 7, "preview_prompts": ("a",)}
    run = steered(studio, {1: "save", 2: "preview"}, **settings)[0].run
    assert same_lora(run.lora, studio.train("plain", **settings).run.lora) and logged(run, "preview") == [0, 2, 7]
    assert same_lora(run.checkpoint(1), studio.train("one", steps=1).run.lora), "keep_last leaves it alone"


def test_a_run_that_was_finished_early_rests_until_its_length_changes(studio):
    settings = {"steps": 9, "save_every": 0, "preview_prompts": ("a",)}
    trained, steering = steered(studio, {2: "finish"}, **settings)
    run = trained.run
    assert run.events()[-1] == {"event": "end", "step": 2, "outcome": "finished", "early": True}
    assert trained.settings.steps == 2 and logged(run, "preview") == logged(run, "validation") == [0, 2]
    assert same_lora(run.lora, studio.train("two", steps=2).run.lora)
    with pytest.raises(KilnError, match="not training now"):
        steering.ask(run.identity(), "save")

    again = studio.train(fork=True, **settings)
    assert (again.run, again.settings.steps, run.saved_step()) == (run, 2, 2)
    assert "finished early, at step 2 of 9" in said(again)
    assert same_lora(studio.train(**settings | {"steps": 5}).lora, studio.train("five", steps=5).lora)


def test_steering_serves_only_the_run_in_progress():
    steering = Steering()
    with steering.serving("one", has_previews=False):
        for run_id, action, words in [("two", "save", "not training"), ("one", "preview", "no preview prompts")]:
            with pytest.raises(KilnError, match=words):
                steering.ask(run_id, action)
        steering.ask("one", "finish")
        assert steering.pending() == ["finish"]
    with steering.serving("two", has_previews=False):
        assert steering.take() == []
