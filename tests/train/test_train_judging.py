"""What a run says of its pictures and of its checkpoints."""

import random

import kit
import pytest

from framekiln.core.train.run.best import best_checkpoint
from framekiln.core.train.run.events import from_line, to_line
from framekiln.core.train.run.folder import Run
from framekiln.core.train.run.high_loss import high_losses
from framekiln.core.train.run.records import write_rows

SHORT = {"steps": 18, "save_every": 12, "blocks": "2", "caption_dropout": 0.05}
WRONG = {"5.png": "a red circle", "14.png": "a blue square"}
"""A cyan circle and a blue triangle."""


def listed(run, events=None):
    return [found.name for found in high_losses(run, events or run.events())]


def test_two_wrong_captions_of_24_are_listed_and_training_is_the_same(kiln):
    source = kit.pictures(kiln.folder / "pictures", 24)
    for name, caption in WRONG.items():
        (source / name).with_suffix(".txt").write_text(caption)
    kiln = kiln.on(source, resolution=64, batch_size=12)
    kiln.cancel(at=14, **SHORT)
    trained = kiln.train(**SHORT)
    assert sorted(listed(trained.run)) == sorted(WRONG)
    assert [note.split(":")[0] for note in trained.report.notes if "High loss" in note] == [
        f"High loss on {name}" for name in listed(trained.run)
    ]
    checks = trained.of("captions", "ratios")
    assert len(checks) == 2 and sum(map(len, checks)) == len(checks[0] | checks[1]) == 24

    unchecked = kiln.train("unchecked", **SHORT, check_captions=False)
    assert trained.distance(unchecked) == 0 and not unchecked.of("captions")
    assert trained.of("step", "losses") == unchecked.of("step", "losses")

    (source / "5.txt").write_text("a cyan circle")
    mended = kiln.on(source, resolution=64, batch_size=12).train(**SHORT | {"steps": 19}, on_change="continue")
    assert listed(mended.run) == ["14.png"] and len(mended.of("captions", "ratios")[-1]) == 1


def test_an_items_loss_is_its_part_of_the_steps_unless_its_caption_was_dropped(kiln):
    batched = kiln.on(kiln.cache.dataset.options.source, resolution=32, batch_size=4)
    for step in batched.train(steps=2, blocks="2").of("step"):
        losses = [loss for *_, loss in step["losses"]]
        assert len(set(losses)) > 2 and sum(losses) / len(losses) == pytest.approx(step["loss"], rel=1e-3)
    assert kiln.train("dropped", steps=1, blocks="2", caption_dropout=1.0).of("step", "losses") == [[]]


@pytest.fixture
def run(tmp_path):
    write_rows(Run(tmp_path).dataset_file, [(f"{n}.png", "", f"{n:08}", False) for n in range(24)])
    return Run(tmp_path)


def log_of(factor, size=lambda item: "1x4096", level=lambda item, rng: rng.random()):
    """20 epochs whose loss falls with the steps, and rises tenfold with the noise level."""
    rng, events = random.Random(0), []
    for step in range(1, 481):
        item = step % 24
        noise = level(item, rng)
        loss = 10**noise * step**-0.2 * rng.lognormvariate(0, 0.2) * factor(item, step)
        events.append({"event": "step", "step": step, "losses": [[f"{item:08}", size(item), noise, loss]]})
    return events


def test_only_a_loss_that_stays_far_above_its_peers_at_equal_noise_is_listed(run):
    assert listed(run, log_of(lambda item, step: {3: 3, 7: 5, 9: 1.4}.get(item, 1))) == ["7.png", "3.png"]
    assert listed(run, log_of(lambda item, step: 9 if item == 3 and step < 240 else 1)) == []
    assert listed(run, log_of(lambda *_: 1, level=lambda item, rng: 0.99 if item == 3 else rng.random())) == []
    assert listed(run, log_of(lambda item, step: 4 if item < 3 else 1, size=lambda item: str(item < 3))) == []


def test_captions_are_held_against_each_other(run):
    def checked(*ratios):
        return [{"event": "captions", "step": 1, "ratios": {f"{n:08}": ratio for n, ratio in enumerate(ratios)}}]

    assert listed(run, checked(*[1.3, 1.31, 1.29] * 4)) == []
    assert listed(run, checked(1.04, *[0.98, 0.981, 0.979] * 4)) == ["0.png"]
    assert listed(run, checked(1.04, *[0.5, 0.6, 0.7] * 4)) == []


@pytest.mark.parametrize("fields", [{"losses": [[1]]}, {"losses": "x"}, {"ratios": {"a": 0}}, {"ratios": []}])
def test_damaged_figures_are_passed_over(fields):
    assert from_line(to_line({"event": "step", "step": 1, "loss": 1.0, **fields})) is None


def test_the_best_checkpoint_comes_with_its_reason(kiln, run):
    trained = kiln.train(steps=2, validate_every=1, blocks="2")
    base, *losses = trained.of("validation", "validation_loss")
    best = best_checkpoint(trained.run, trained.run.events())
    assert (best.step, best.file, best.held_out_files) == (1 + losses.index(min(losses)), "best.safetensors", 2)
    assert (best.validation_loss, best.base_loss) == (min(losses), base) and "may be luck" in best.reason
    later = [*trained.run.events(), {"event": "validation", "step": 9, "validation_loss": 1.5 * min(losses)}]
    assert "By step 9 it is 50.0% higher" in best_checkpoint(trained.run, later).reason
    assert best_checkpoint(run, []).step is None and "Nothing is held out" in best_checkpoint(run, []).reason
