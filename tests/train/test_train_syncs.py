"""A step waits for the card once, and what is decided on the card comes out as if the host had decided it."""

from dataclasses import replace

import kit
import pytest
import torch
from syncs import syncs, syncs_by_step

from framekiln.core.devices import uploaded
from framekiln.core.families.opening import open_model
from framekiln.core.pipeline.trainable import FamilyNetwork, FamilyTrainable
from framekiln.core.report import Report
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train import trainer
from framekiln.core.train.loop import train
from framekiln.core.train.plan import plan_run
from framekiln.core.train.run.folder import Run
from framekiln.core.train.trainable import PredictionError

CUDA = torch.device("cuda")
SMALL = {"blocks": "2", "rank": 2, "learning_rate": 0.01, "ema_decay": 0.9}


def events(model, cache, folder, device, **settings):
    trainable = FamilyTrainable(model, device)
    return train(trainable, plan_run(trainable, TrainSettings(**SMALL | settings)), cache, Run(folder), Report())


@pytest.mark.gpu
def test_a_blocking_copy_is_counted_and_an_upload_is_not():
    values = torch.randn(1 << 16)
    with syncs() as blocking:
        values.to(CUDA)
    with syncs() as queued:
        copy = uploaded(values.expand(2, -1), CUDA, torch.float64)
    assert (blocking.total(), queued.total()) == (1, 0) and torch.equal(copy.cpu(), values.double().expand(2, -1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision", "settings"),
    [
        ("tiny-anima", "auto", {"adapter": "dora", "accumulation": 2}),
        ("tiny-hunyuan15", "fp16", {"task": "image-to-video", "pin_memory": True}),
    ],
)
def test_a_step_syncs_once(name, precision, settings, tmp_path):
    """With captions that are new to it and of unequal length, masks and output preservation."""
    model, video = open_model(name), "task" in settings
    source = kit.clips(tmp_path / "data", 4) if video else kit.pictures(tmp_path / "data", 8, (32, 32))
    (source / "0.txt").write_text('a very small ring that says "hello"')
    options = {"resolution": 32, "batch_size": 2, "trigger_word": "ring", "class_word": "square", "alpha_mask": True}
    cache = kit.cached(model, source, tmp_path / "cache", CacheSettings(start_frames=video), **options)
    steps = syncs_by_step(
        events(replace(model, precision=precision), cache, tmp_path / "run", CUDA, steps=2, **settings)
    )
    assert [sites.total() for sites in steps] == [1], steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_kernels])])
@pytest.mark.parametrize("fault", ["gradient", "loss"])
def test_a_step_that_the_device_skips_leaves_what_the_host_would(prepared, tmp_path, monkeypatch, device, fault):
    """The first and the third step fail. A loss can overflow while its gradient does not."""
    predict, calls = FamilyNetwork.prediction_error, []

    def faulty(*given):
        calls.append(None)
        error = predict(*given).picture
        if len(calls) not in (1, 3):
            return PredictionError(error)
        if fault == "loss":
            return PredictionError(error * 1e-30 + 1e30)
        error.register_hook(lambda gradient: gradient * torch.nan)
        return PredictionError(error)

    def trained(name):
        calls.clear()
        kinds = [event["event"] for event in events(model, cache, tmp_path / name, torch.device(device), steps=4)]
        assert [kind for kind in kinds if kind in ("step", "skipped")] == ["skipped", "step"] * 2
        return Run(tmp_path / name).state().read()

    model, cache = prepared
    cache = replace(cache, entries=tuple(entry for entry in cache.entries if not entry.item.validation))
    monkeypatch.setattr(FamilyNetwork, "prediction_error", faulty)
    on_device = trained("device")
    monkeypatch.setattr(trainer, "can_skip_on_device", lambda *_: False)
    torch.testing.assert_close(on_device, trained("host"), rtol=0, atol=0)


def test_ctrl_c_while_the_loss_is_read_finishes_the_step_and_saves_it(kiln, monkeypatch):
    whole, update = kiln.train("whole", **SMALL), trainer.step_unless

    def interrupted(tensor):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def then_interrupt(*given):
        update(*given)
        monkeypatch.setattr(torch.Tensor, "tolist", interrupted)

    monkeypatch.setattr(trainer, "step_unless", then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        kiln.train(**SMALL)
    assert Run(kiln.folder / "run").saved_step() == 1 and kiln.train(**SMALL).distance(whole) == 0


@pytest.mark.parametrize("recovers", [True, False])
def test_after_a_recovery_the_steps_batches_are_taken_again(kiln, monkeypatch, recovers):
    whole, predict, calls = kiln.train("whole", accumulation=3, steps=1, **SMALL), FamilyNetwork.prediction_error, []

    def out_of_memory(gradient):
        raise torch.OutOfMemoryError("in the second batch's backward")

    def failing(*given):
        error = predict(*given)
        calls.extend([None] * torch.is_grad_enabled())
        if len(calls) == 2:
            error.picture.register_hook(out_of_memory)
        return error

    monkeypatch.setattr(FamilyNetwork, "prediction_error", failing)
    monkeypatch.setattr(FamilyNetwork, "recover", lambda *_: recovers)
    if recovers:
        assert kiln.train(accumulation=3, steps=1, **SMALL).distance(whole) == 0 and len(calls) == 5
    else:
        with pytest.raises(torch.OutOfMemoryError):
            kiln.train(accumulation=3, steps=1, **SMALL)
