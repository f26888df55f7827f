"""The VAE tries again in smaller pieces, and a finished latent is never lost."""

import re
from pathlib import Path

import pytest
import stand_in_card
import torch
from accelerated import sampled
from kit import CPU, cached, command, pictures
from PIL import Image

from framekiln.core.accel import residency
from framekiln.core.cache.check import check_cache
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae, vae_fit
from framekiln.core.model.vae_memory import vae_bytes
from framekiln.core.pipeline.encoders import FamilyEncoders
from framekiln.core.report import Report
from framekiln.core.sample.keeping import UndecodedError, holding, keeping, read_latent
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.model import VaeOptions
from framekiln.core.settings.workload import Workload

WIDE = {"width": 208, "height": 32, "steps": 1}


def refusing(monkeypatch, model, method, when, error=torch.OutOfMemoryError):
    family = type(model.family)
    real = getattr(family, method)

    def limited(self, loaded, x, options):
        if when(x, options):
            raise error("CUDA out of memory" if error is torch.OutOfMemoryError else "a kernel failed")
        return real(self, loaded, x, options)

    monkeypatch.setattr(family, method, limited)


@pytest.mark.parametrize(("name", "cells"), [("tiny-anima", 16), ("tiny-hunyuan15", 8)])
def test_decoding_goes_on_in_smaller_tiles_and_says_so(monkeypatch, name, cells):
    model = open_model(name)
    expected = sampled(model, **WIDE, vae=VaeOptions(tile=128))
    refusing(monkeypatch, model, "decode_pixels", lambda raw, _: raw.shape[-1] > cells)
    result = sampled(model, **WIDE)
    torch.testing.assert_close(result.pixels, expected.pixels, atol=1e-4, rtol=0)
    assert "Decoding ran out of memory, and was done again in tiles of 128 px" in result.describe()


def test_a_clip_first_tries_fewer_frames_at_a_time(monkeypatch):
    model, pixels, report = open_model("tiny-hunyuan15"), torch.rand(1, 3, 9, 32, 208), Report()
    with model.use(["vae"], CPU) as loaded:
        expected = vae.encode(model, loaded, pixels, VaeOptions())
        refusing(monkeypatch, model, "encode_pixels", lambda _, options: not options.patch_convolutions)
        torch.testing.assert_close(vae.encode(model, loaded, pixels, VaeOptions(), report), expected, atol=1e-4, rtol=0)
    assert report.notes == ["Encoding ran out of memory, and was done again four frames at a time (exact)."]


@pytest.mark.parametrize(
    ("error", "tries", "says"), [(torch.OutOfMemoryError, 3, "memory"), (RuntimeError, 1, "kernel")]
)
def test_the_error_holds_the_latent_and_only_memory_is_retried(monkeypatch, error, tries, says):
    model, calls = open_model("tiny-anima"), []
    expected = sampled(model, **WIDE).latent
    refusing(monkeypatch, model, "decode_pixels", lambda *_: calls.append(1) or True, error)
    with pytest.raises(UndecodedError, match=says) as raised:
        sampled(model, **WIDE)
    assert torch.equal(raised.value.latent, expected) and len(calls) == tries


def test_a_folder_that_refuses_the_latent_is_passed_over(tmp_path):
    (tmp_path / "file").touch()
    latent = torch.rand(1, 4, 1, 2, 2)
    for folders, says in ((["file"], "could not be kept either"), (["file", "other"], "is kept in .*other")):
        with (
            pytest.raises(KilnError, match=says),
            keeping("x", "decode it", *(tmp_path / name for name in folders)),
            holding(latent),
        ):
            raise MemoryError
    assert torch.equal(read_latent(tmp_path / "other/x-001.latent"), latent)


def test_the_command_keeps_the_latent_and_decode_makes_the_same_picture(tmp_path, capsys, monkeypatch):
    model = ("--model", "tiny-anima", "--out", tmp_path)
    sample = ("sample", *model, "--prompt", "a red circle", "--steps", 2)
    (expected,) = command(capsys, *sample)["files"]
    with monkeypatch.context() as short:
        refusing(short, open_model("tiny-anima"), "decode_pixels", lambda *_: True)
        kept = re.search(r"kept in (.*\.latent): .*framekiln decode", command(capsys, *sample, status=2))[1]
    (decoded,) = command(capsys, "decode", kept, *model)["files"]
    difference = [torch.tensor(list(Image.open(file).tobytes())) for file in (expected, decoded)]
    assert Path(kept).parent == tmp_path and (difference[0] - difference[1]).abs().max() <= 1

    other = ("--model", "tiny-hunyuan15", "--out", tmp_path)
    assert "choose the model that made it" in command(capsys, "decode", kept, *other, status=2)
    assert "holds no latent" in command(capsys, "decode", expected, *model, status=2)
    assert "is not a file" in command(capsys, "decode", tmp_path, *model, status=2)


@pytest.mark.parametrize("known", ["by the estimate", "by an error"])
def test_a_cache_names_the_smaller_tile_in_its_keys_and_keeps_it(tmp_path, monkeypatch, known):
    model, source = open_model("tiny-anima"), pictures(tmp_path / "data", 2, (256, 256))

    def build(folder="cache", tile=None):
        return cached(model, source, tmp_path / folder, CacheSettings(VaeOptions(tile=tile)), resolution=256)

    asked = build("asked", 192)
    with monkeypatch.context() as short:
        if known == "by an error":
            refusing(short, model, "encode_pixels", lambda pixels, _: pixels.shape[-1] > 192)
        else:
            short.setattr(vae_fit, "budget", lambda *_: 2**30)
            short.setattr(vae_fit, "vae_bytes", lambda _, workload, *a, **k: 2**30 * (not workload.vae_tile))
        fitted = build()
    key = fitted.entries[0].latents[0]
    assert fitted.digest == asked.digest and fitted.encoded == {"latents": 2, "text": 2}
    assert torch.equal(fitted.store.read(key)["latent"], asked.store.read(key)["latent"])
    assert "tiles of 192 px to fit the memory, which changes their values slightly" in fitted.describe()

    later = build()
    assert later.digest == fitted.digest and later.encoded["latents"] == 0 and str(later.tile_file) in later.describe()
    assert check_cache(FamilyEncoders(model, CPU), later, ["latents"]).passed
    later.tile_file.write_text("damaged")
    assert build().tile == 0


def test_tiles_that_did_not_help_are_forgotten(tmp_path, monkeypatch):
    model, source = open_model("tiny-anima"), pictures(tmp_path / "data", 1, (256, 256))
    refusing(monkeypatch, model, "encode_pixels", lambda *_: True)
    with pytest.raises(torch.OutOfMemoryError):
        cached(model, source, tmp_path / "cache", resolution=256)
    assert not list((tmp_path / "cache").glob("tile-*"))


@pytest.mark.oracle
@pytest.mark.parametrize("encoding", [False, True])
def test_the_full_size_estimate_leaves_cudnn_room_above_the_count(card, tmp_path, encoding):
    with stand_in_card.at_full_size(card):
        model, device = stand_in_card.family_model("hunyuan15", tmp_path), stand_in_card.CUDA
        code, shape = (vae.encode, (3, 21, 256, 256)) if encoding else (vae.decode, (32, 6, 16, 16))
        with model.use(["vae"], device, keep=False) as loaded:
            weights = card.used
            with card.counting() as counts:
                code(model, loaded, torch.zeros(1, *shape), VaeOptions())
        estimate = vae_bytes(model, Workload(21, 256, 256, vae_tile=256), model.placement(device), encoding=encoding)
    assert counts.peak - weights < estimate < counts.peak - weights + 2**30 and counts.peak < 4 * 2**30


def test_idle_networks_leave_the_card_before_any_value_changes(card, monkeypatch):
    model, device = open_model("tiny-anima"), stand_in_card.CUDA
    refusing(monkeypatch, model, "decode_pixels", lambda *_: residency.idle_bytes(device))
    assert "done again with idle networks off the GPU (exact)" in sampled(model, device, **WIDE).describe()
