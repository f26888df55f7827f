from pathlib import Path

import pytest
import torch
from kit import CPU, cached, clips, command, pictures, saved

from framekiln.core.cache.check import check_cache
from framekiln.core.cache.store import Store
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae
from framekiln.core.pipeline.encoders import FamilyEncoders
from framekiln.core.settings.cache import CacheSettings


@pytest.fixture
def built(tmp_path):
    model = open_model("tiny-anima")
    return model, cached(model, pictures(tmp_path / "data"), tmp_path / "cache", batch_size=4)


def checked(model, cache, *stages):
    return check_cache(FamilyEncoders(model, CPU), cache, *stages)


def failures(model, cache, *stages):
    verdict = checked(model, cache, stages)
    assert not verdict.passed
    return {name: " ".join(stage.problems) for name, stage in verdict.stages.items() if stage.status == "fail"}


def test_a_sound_cache_passes_and_stages_can_be_skipped(built):
    verdict = checked(*built)
    assert [stage.status for stage in verdict.stages.values()] == ["pass"] * 3 and verdict.sheet.height > 2 * 192
    assert [stage.status for stage in checked(*built, ["text"]).stages.values()] == [
        "skipped",
        "pass",
        "skipped",
    ]


def test_an_image_to_video_cache_passes(tmp_path):
    model = open_model("tiny-hunyuan15")
    verdict = checked(
        model, cached(model, clips(tmp_path / "data"), tmp_path / "cache", CacheSettings(start_frames=True))
    )
    assert verdict.passed and "start_latent" in verdict.describe()


def test_latents_fail_for_another_pictures_latent(built):
    model, cache = built
    cache.store.write(cache.entries[0].latents[0], cache.store.read(cache.entries[1].latents[0]))
    found = failures(model, cache, "latents", "text", "batch")
    assert list(found) == ["latents"] and "0.png: its cached latent differs" in found["latents"]


def test_latents_fail_for_nan(built, monkeypatch):
    model, cache = built
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "isfinite", lambda tensor: torch.tensor(True))
        cache.store.write(cache.entries[2].latents[0], {"latent": torch.full((16, 1, 8, 8), torch.nan)})
    assert "NaN" in failures(model, cache, "latents")["latents"]


def test_latents_fail_for_pixels_out_of_range(built, monkeypatch):
    real = vae.to_signed
    monkeypatch.setattr(vae, "to_signed", lambda frames: real(frames) * 255)
    assert "differs from a new encoding" in failures(*built, "latents")["latents"]


def test_a_lossy_round_trip_fails(built, monkeypatch):
    real = Store.write
    monkeypatch.setattr(
        Store, "write", lambda store, key, tensors: real(store, key, {k: v.half() for k, v in tensors.items()})
    )
    assert all("on the way to disk" in text for text in failures(*built, "latents", "text").values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text | {"t5_ids": text["t5_ids"].float()}, "not integers"),
        (lambda text: {name: value[:0] for name, value in text.items()}, "no tokens"),
        (lambda text: text | {"t5_ids": text["t5_ids"] + 1}, "t5_ids differs"),
    ],
)
def test_text_fails(built, change, cause):
    model, cache = built
    cache.store.write(key := cache.entries[1].texts[0], change(cache.store.read(key)))
    assert cause in failures(model, cache, "text")["text"]


def test_text_fails_without_the_dropout_entry(built):
    Path(built[1].store.path(built[1].empty_text)).unlink()
    assert "the empty caption" in failures(*built, "text")["text"]


def test_the_batch_fails_for_a_misshapen_entry(built):
    model, cache = built
    cache.store.write(cache.entries[0].texts[0], {"states": torch.ones(3, 5), "t5_ids": torch.ones(3).int()})
    assert "not 64 wide" in failures(model, cache, "batch")["batch"]
    cache.store.write(cache.entries[0].latents[0], {"latent": torch.ones(16, 1, 4, 4)})
    assert "could not be built" in failures(model, cache, "batch")["batch"]


def test_the_command_reports_each_stage_and_builds_nothing(tmp_path, built, capsys):
    arguments = ("check", tmp_path / "data", "--model", "tiny-anima", "--cache-dir", tmp_path / "cache")
    assert command(capsys, *arguments)["passed"]
    saved({"latent": torch.ones(1)}, Path(built[1].store.path(built[1].entries[3].latents[0])))
    result = command(capsys, *arguments, "--skip", "batch", status=1)
    assert [result[stage] for stage in ("latents", "text", "batch")] == ["fail", "pass", "skipped"]
    assert "3.png" in result["problems"]["latents"][0] and Path(result["sheet"]).is_file()
