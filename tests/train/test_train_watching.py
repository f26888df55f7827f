"""Events, validation, previews and checkpoints, and what a run leaves behind."""

import gc
import hashlib
import json
import sys
import threading
import weakref
from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from framekiln.core.families.anima.denoiser import AnimaDenoiser
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.request import Request
from framekiln.core.train.previews import latest_previews, preview_frames
from framekiln.core.train.trainer import Trainer
from framekiln.core.weights.checkpoint import Checkpoint
from framekiln.core.weights.spec import NetworkSpec

PREVIEWS = {"preview_prompts": ("a red circle", "a blue square"), "preview_steps": 2}


@pytest.fixture
def loads(monkeypatch):
    """Each network that gets loaded: its spec and a weak reference to it."""
    load, seen = NetworkSpec.load, []

    def watched(spec, *args):
        net = load(spec, *args)
        seen.append((spec, weakref.ref(net)))
        return net

    monkeypatch.setattr(NetworkSpec, "load", watched)
    return seen


def roles(model, loads):
    return [role for spec, _ in loads for role, own in model.specs.items() if own is spec]


def test_step_events_carry_rate_time_left_and_memory(kiln):
    trained = kiln.train()
    assert trained.events == trained.run.events()
    first, second, last = trained.of("step")
    pace = (first["seconds"] + second["seconds"]) / 2
    assert second["steps_per_second"] == pytest.approx(1 / pace, rel=0.02)
    assert second["seconds_left"] == pytest.approx(pace, abs=0.06) and last["seconds_left"] == 0
    assert last["ram_bytes"] > 1e8


@pytest.mark.parametrize("optimizer", ["adamw", "schedulefree"])
def test_watching_does_not_change_the_result(kiln, optimizer):
    pytest.importorskip("torch" if optimizer == "adamw" else optimizer)
    watched = kiln.train("watched", optimizer=optimizer, save_every=1, **PREVIEWS)
    assert watched.of("preview", "step") == [0, 0, 1, 1, 2, 2, 3, 3]
    assert watched.distance(kiln.train(optimizer=optimizer, cache_in_memory=True)) == 0


def test_a_preview_is_what_the_sampler_makes_with_the_saved_lora(kiln):
    trained = kiln.train(seed=5, learning_rate=0.02, preview_negative="a triangle", **PREVIEWS)
    request = Request("a blue square", "a triangle", seed=5, width=32, height=32, steps=2)
    expected = sample(kiln.model.with_lora(trained.run.lora), request, kit.CPU).pixels[0, 0].numpy() * 255
    before, after = (np.asarray(Image.open(trained.run.preview(step, 1, ".png"))) for step in (0, 3))
    assert np.abs(after - expected).max() <= 1 < np.abs(before - expected).max()


def test_kohyas_options_in_a_preview_line_are_honoured_or_named(kiln):
    line = "a red--ish circle --w 48 --H 16 --g 3.5 --d 7 --n a square, blue --s 3 --l 2.5 --ss euler_a"
    settings = {"steps": 1, "learning_rate": 0.02, "preview_prompts": (line, "a"), "preview_steps": 2}
    trained = kiln.train(**settings)
    request = Request("a red--ish circle", "a square, blue", seed=7, width=48, height=16, steps=3, cfg=2.5)
    expected = sample(kiln.model.with_lora(trained.run.lora), request, kit.CPU).pixels[0, 0].mul(255).round().numpy()
    first, second = (Image.open(file) for file in latest_previews(trained.run, trained.events))
    assert np.abs(np.asarray(first) - expected).max() <= 1 and second.size == (32, 32)
    assert first.info["parameters"].splitlines() == [
        "a red--ish circle",
        "Negative prompt: a square, blue",
        'Steps: 3, CFG scale: 2.5, Seed: 7, Size: 48x16, Model: tiny-anima, LoRAs: "run/lora.safetensors: 1", '
        "Run: run, Training step: 1",
    ]
    again = kiln.train(**settings)
    assert not again.events and "--g, --ss in the preview prompts" in again.report.not_engaged


def test_a_failed_preview_is_reported_and_training_goes_on(kiln, monkeypatch):
    decode, calls = vae.decode, []

    def short_of_memory(*args):
        calls.append(1)
        if len(calls) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(*args)

    monkeypatch.setattr(vae, "decode", short_of_memory)
    trained = kiln.train(**PREVIEWS)
    assert "ran out of memory" in trained.of("preview_failed", "reason")[0] and len(trained.of("preview")) == 3
    assert any("A preview failed" in note for note in trained.report.notes)
    assert trained.distance(kiln.train("plain")) == 0


def test_previews_without_a_text_encoder_fail_alone(kiln):
    model = open_model("tiny-anima")
    bare = replace(model, components={role: part for role, part in model.components.items() if role != "text_encoder"})
    trained = replace(kiln, model=bare).train(steps=1, **PREVIEWS)
    assert "needs the Qwen3 text encoder" in trained.of("preview_failed", "reason")[0] and trained.run.lora.exists()


def test_a_cancel_during_a_preview_is_no_failed_preview(kiln):
    validation_calls = 2
    stopped = kiln.cancel(at=3, calls=validation_calls + 1, signal=RuntimeError, **PREVIEWS)
    assert not stopped.of("preview_failed") and stopped.of("preview", "step") == [0, 0]
    assert stopped.of("validation", "step") == [0, 3]


def test_a_full_cache_needs_no_encoder(kiln, loads):
    model = open_model("tiny-anima")
    replace(kiln, model=model).train(steps=1)
    assert roles(model, loads) == ["dit", "adapter"]


def test_previews_load_the_text_encoder_once_and_drop_it_before_the_first_step(kiln, loads):
    model = open_model("tiny-anima")
    for event in replace(kiln, model=model).start(steps=2, save_every=1, **PREVIEWS):
        if event["event"] == "start":
            assert loads[0][1]() is None
    assert roles(model, loads) == ["text_encoder", "dit", "adapter", "vae"]


def test_validation_has_fixed_noise(kiln):
    still = kiln.train(learning_rate=1e-9, validate_every=1).of("validation", "validation_loss")
    assert len(still) == 4 and still == pytest.approx([still[0]] * 4, rel=1e-5)
    assert kiln.train("other", steps=1, seed=9).of("validation", "validation_loss")[0] == still[0]


def test_the_best_checkpoint_is_marked_and_outlives_keep_last(kiln, monkeypatch):
    losses = iter([0.1, 0.9, 0.5, 0.7, float("nan"), 0.6, 0.8])
    monkeypatch.setattr(Trainer, "validate", lambda *_: next(losses))
    settings = {"save_every": 1, "keep_last": 2, "blocks": "5"}
    run = kiln.train(steps=3, **settings).run
    (run.checkpoint(1).parent / "step-mine.safetensors").write_bytes(b"a user's")
    trained = kiln.train(steps=6, **settings)
    assert [event["step"] for event in trained.of("validation") if event["best"]] == [1, 2]
    assert run.checkpoints() == [2, 5, 6] and len(list(run.checkpoint(1).parent.iterdir())) == 4
    assert Checkpoint.open(run.best).digest == Checkpoint.open(run.checkpoint(2)).digest
    assert "best.safetensors is step 2, with a validation loss of 0.5000." in trained.report.notes


def test_tensorboard_gets_the_curve_once_even_after_a_kill(kiln):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = kiln.train(steps=1).run
    state = (run.folder / "resume.state").read_bytes()
    kiln.train(steps=2)
    (run.folder / "resume.state").write_bytes(state)
    trained = kiln.train(**PREVIEWS)
    board = reader.EventAccumulator(str(run.board)).Reload()
    assert [point.step for point in board.Scalars("loss")] == [1, 2, 3]
    assert [point.value for point in board.Scalars("loss")] == pytest.approx(trained.of("step", "loss"))
    assert board.Scalars("validation_loss") and board.Images("preview/1")[-1].width == 32


def test_training_needs_no_tensorboard(kiln, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    trained = kiln.train(steps=1)
    assert trained.run.lora.exists() and not trained.run.board.exists()


def test_the_largest_batch_is_tried_first_and_teaches_nothing(kiln, tmp_path, monkeypatch):
    kit.pictures(tmp_path / "small", 4, (32, 32)), kit.pictures(tmp_path / "large", 1, (64, 64))
    subset = '[[datasets]]\nresolution = {}\n[[datasets.subsets]]\nimage_dir = "{}"\ncaption_extension = ".txt"\n'
    (tmp_path / "config.toml").write_text(subset.format(32, "small") + subset.format(64, "large"))
    kiln, call, sides = kiln.on(tmp_path / "config.toml"), AnimaDenoiser.__call__, []
    monkeypatch.setattr(
        AnimaDenoiser, "__call__", lambda own, x, *rest: sides.append(x.shape[-1]) or call(own, x, *rest)
    )
    probed = kiln.train(steps=1)
    assert sides == [8, 4]
    monkeypatch.setattr(Trainer, "probe_memory", lambda *_: None)
    assert probed.distance(kiln.train("plain", steps=1)) == 0


def test_metadata_describes_the_run_and_keeps_private_things_out(kiln, source, tmp_path):
    kiln = kiln.on(source, resolution=32, trigger_word="zork")
    start = kiln.train("start", steps=1).run.lora
    data = kiln.train(start_from=start, optimizer="muon", **PREVIEWS).run.lora.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header, metadata = data[8:end].decode(), json.loads(data[8:end])["__metadata__"]
    assert tmp_path.name not in header and "assets" not in header and "circle" not in header
    expected = {
        "ss_network_dim": "4",
        "ss_steps": "3",
        "ss_optimizer": "muon",
        "framekiln.blocks": "6",
        "ss_base_model_version": "anima",
    }
    assert expected.items() <= metadata.items() and metadata["modelspec.trigger_phrase"] == "zork"
    assert metadata["sshs_model_hash"] == hashlib.sha256(data[end:]).hexdigest()
    assert json.loads(metadata["ss_dataset_dirs"]) == {"pictures": {"n_repeats": 1, "img_count": 7}}

    tagged = Checkpoint.open(kiln.train("tagged", steps=1, store_tags=True).run.lora).metadata
    assert json.loads(tagged["ss_tag_frequency"])["pictures"]["zork"] == 7
    bare = Checkpoint.open(kiln.train("bare", steps=1, store_metadata=False).run.lora).metadata
    assert bare.keys() == {
        *kiln.model.family.lora_metadata,
        "framekiln.blocks",
        "sshs_model_hash",
        "modelspec.hash_sha256",
    }


@pytest.mark.parametrize("adapter", ["lora", "lokr", "loha"])
def test_finishing_cancelling_and_failing_leave_the_model_as_it_was(kiln, adapter):
    def survey():
        with kiln.model.use(["dit"], kit.CPU) as loaded:
            dit = loaded.nets["dit"]
            layers = [
                (n, id(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for n, m in dit.named_modules()
            ]
            weights = [(n, p.detach().numpy().tobytes(), p.requires_grad, p.grad) for n, p in dit.named_parameters()]
            return layers, weights, sorted(vars(dit)), torch.get_rng_state().tolist(), torch.is_grad_enabled()

    def trainers():
        gc.collect()
        return sum(type(thing) is Trainer for thing in gc.get_objects())

    before, threads, alive = survey(), set(threading.enumerate()), trainers()
    lora = kiln.train(steps=1, adapter=adapter).run.lora
    kiln = replace(kiln, model=kiln.model.with_lora(lora))
    kiln.cancel("cancelled", at=1, adapter=adapter)
    kiln.cancel("failed", at=1, adapter=adapter, signal=ZeroDivisionError)
    kiln = replace(kiln, model=replace(kiln.model, loras=()))
    assert survey() == before and set(threading.enumerate()) <= threads and trainers() <= alive


@pytest.mark.parametrize("adapter", ["lora", "lokr", "loha"])
def test_sampling_and_training_take_turns_under_inference_mode(kiln, adapter):
    settings, request = {"adapter": adapter, "blocks": "4-5"}, Request("a red circle", steps=1, width=32, height=32)
    below = kiln.train("below", steps=1, **settings).run.lora
    plain = replace(kiln, model=kiln.model.with_lora(below)).train("plain", **settings)
    with torch.inference_mode():
        hosted = replace(kiln, model=open_model("tiny-anima").with_lora(below))
        before = sample(hosted.model, request, kit.CPU).pixels
        hosted.train(steps=2, gradient_checkpointing=True, **settings, **PREVIEWS)
        assert torch.equal(sample(hosted.model, request, kit.CPU).pixels, before)
        trained = hosted.train(**settings)
    assert trained.distance(plain) == 0 and any("on top of" in note for note in trained.report.notes)


@pytest.mark.parametrize(("task", "adapter"), [("text", "lora"), ("image-to-video", "lokr")])
def test_a_video_model_trains_resumes_and_previews_clips(kiln, tmp_path, task, adapter):
    kiln = replace(kiln, model=open_model("tiny-hunyuan15"))
    kiln = kiln.on(kit.clips(tmp_path / "clips"), CacheSettings(start_frames=task != "text"))
    settings = {"task": task, "adapter": adapter}
    with torch.inference_mode():
        kiln.cancel(at=2, **settings)
        trained = kiln.train(preview_prompts=("a red circle",), preview_steps=2, **settings)
    assert trained.distance(kiln.train("whole", **settings)) == 0
    assert [frame.size for frame in preview_frames(latest_previews(trained.run, trained.events))] == [(64, 64)] * 9
    exif = Image.open(*latest_previews(trained.run, trained.events)).getexif().get_ifd(ExifTags.IFD.Exif)
    assert exif[ExifTags.Base.UserComment][8:].decode("utf-16-be").startswith("a red circle\nSteps: 2,")


def test_a_cancel_frees_the_weights_and_moments_while_its_traceback_lives(kiln, monkeypatch):
    train_step, trainers = Trainer.train_step, []
    monkeypatch.setattr(Trainer, "train_step", lambda own, draws: trainers.append(own) or train_step(own, draws))
    kiln.cancel(at=1, calls=2, accumulation=2)
    assert not trainers[0].optimizer.state
    assert not any(p.numel() or p.grad is not None for p in trainers[0].adapter.parameters.values())
