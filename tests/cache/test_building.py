import errno
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kit import CPU, FRAMEKILN, cached, clips, in_file_naming, pictures, saved
from PIL import Image

from framekiln.core.cache.batch import BatchReader
from framekiln.core.cache.builder import build_cache
from framekiln.core.cache.store import DamagedEntryError
from framekiln.core.errors import KilnError
from framekiln.core.families.opening import ASSETS, open_model
from framekiln.core.paths import Roots
from framekiln.core.pipeline.encoders import FamilyEncoders
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.model import VaeOptions
from framekiln.core.threads import prefetched
from framekiln.core.weights.naming import WeightSlice
from framekiln.core.weights.spec import NetworkSpec


@pytest.fixture
def build(tmp_path):
    source = pictures(tmp_path / "data")
    return lambda model="tiny-anima", *args, **options: cached(
        open_model(model), source, tmp_path / "cache", *args, **options
    )


def counts(cache):
    return cache.encoded["latents"], cache.encoded["text"]


def altered(tmp_path, role, subfolder, change):
    """tiny-anima with other weights in one part."""
    folder = shutil.copytree(ASSETS / "tiny-anima", tmp_path / "model", dirs_exist_ok=True)
    weights = {key: change(value) for key, value in in_file_naming(open_model("tiny-anima"), role, WeightSlice).items()}
    saved(weights, next((folder / subfolder).glob("*.safetensors")))
    return folder


def test_only_what_changed_is_encoded(tmp_path, build):
    data = tmp_path / "data"
    assert counts(build()) == (4, 4)
    assert (counts(again := build()), again.reused) == ((0, 0), {"latents": 4, "text": 4})
    (data / "1.txt").write_text("another caption")
    assert counts(build()) == (0, 1)
    Image.new("RGB", (64, 64), "orange").save(data / "2.png")
    assert counts(build()) == (1, 0)
    for suffix in (".png", ".txt"):
        (data / f"0{suffix}").rename(data / f"renamed{suffix}")
    (data / "3.png").unlink()
    assert (counts(cache := build()), len(cache.entries)) == ((0, 0), 3)
    assert counts(build(resolution=96)) == (3, 0)
    assert counts(build(trigger_word="sks")) == (0, 3)
    assert counts(build("tiny-anima", CacheSettings(VaeOptions("bf16")))) == (3, 0)


def test_another_encoder_is_noticed_and_a_moved_one_is_not(tmp_path, build):
    build()
    assert counts(build(shutil.copytree(ASSETS / "tiny-anima", tmp_path / "moved"))) == (0, 0)
    assert counts(build(altered(tmp_path, "vae", "vae", lambda value: value * 1.01))) == (4, 0)
    assert counts(build(altered(tmp_path, "text_encoder", "text_encoder", lambda value: value * 1.01))) == (0, 4)


def test_twins_get_an_entry_each(tmp_path, build):
    Image.new("RGB", (64, 64), "orange").save(tmp_path / "data/0.jpg")
    assert len({entry.latents for entry in build().entries}) == 5


def test_a_full_cache_loads_nothing_and_a_build_keeps_nothing(tmp_path, monkeypatch):
    model, source = open_model("tiny-anima"), pictures(tmp_path / "data")
    cached(model, source, tmp_path / "cache")
    assert not any(component.loaded for component in model.components.values())
    monkeypatch.setattr(NetworkSpec, "load", lambda *args, **kwargs: pytest.fail("loaded weights"))
    assert counts(cached(model, source, tmp_path / "cache")) == (0, 0)


def test_text_is_trimmed_literal_and_keeps_integer_ids(tmp_path, build):
    (tmp_path / "data/0.txt").write_text(caption := "a (red:1.5) circle")
    cache, tokenizers = build(), open_model("tiny-anima").tokenizers
    text = cache.store.read(cache.entries[0].texts[0])
    assert text["t5_ids"].tolist() == tokenizers["t5_tokenizer"].tokenizer.encode(caption)
    assert (text["t5_ids"].dtype, set(text)) == (torch.int32, {"states", "t5_ids"})
    assert len(text["states"]) == len(tokenizers["tokenizer"].tokenizer.encode(caption))


def test_variants_flips_masks_and_dropout_reach_the_batch(tmp_path, build):
    (tmp_path / "data/0.txt").write_text("red, round, flat, small")
    picture = Image.open(tmp_path / "data/0.png")
    picture.putalpha(Image.linear_gradient("L").rotate(90).resize((64, 64)))
    picture.save(tmp_path / "data/0.png")
    cache = build(shuffle_tags=True, flip=True, alpha_mask=True)
    reader = BatchReader(cache)
    batches = [reader.read(cache.entries[:1], random.Random(seed), 0.25, epoch=0) for seed in range(200)]
    texts = [tuple(batch.conditions[0]["t5_ids"].tolist()) for batch in batches]
    assert len(set(texts)) == len(set(cache.entries[0].texts)) + 1 > 4
    assert 30 < texts.count((1,)) < 70
    pairs = {(batch.latents.sum().item(), batch.weights[0, 0, 0, 0, 0].item() > 0.5) for batch in batches}
    assert len(pairs) == 2 and {bright for _, bright in pairs} == {False, True}


def test_non_finite_values_are_never_stored(tmp_path, build):
    with pytest.raises(KilnError, match=r"VAE gave NaN .* for .*\.png"):
        build(altered(tmp_path, "vae", "vae", lambda value: value * torch.nan))
    assert not list(tmp_path.glob("cache/latents/*"))


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_entry_is_rebuilt(build, damage):
    cache = build()
    file = Path(cache.store.path(cache.entries[1].latents[0]))
    whole = cache.store.read(cache.entries[1].latents[0])["latent"]
    file.write_bytes(damage(file.read_bytes()))
    assert counts(build()) == (1, 0)
    assert torch.equal(cache.store.read(cache.entries[1].latents[0])["latent"], whole)


def rot(cache, key, damage):
    """With its size and time intact."""
    file = Path(cache.store.path(key))
    status, data = file.stat(), file.read_bytes()
    assert damage(data) != data and len(damage(data)) == len(data)
    file.write_bytes(damage(data))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_silent_rot_is_caught_on_reading_and_one_build_mends_all_of_it(build):
    cache = build()
    first, second, third, _ = cache.entries
    for key in (*first.texts, *second.texts, *second.latents, *third.latents):
        rot(cache, key, lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(DamagedEntryError, match="run again"):
        cache.store.read(first.texts[0])
    assert counts(build()) == (2, 2) and all(map(cache.store.read, cache.needed()))


@pytest.mark.parametrize(("old", "new"), [(b"F32", b"I32"), (b'"latent"', b'"latemt"'), (b"8,8]", b"64] ")])
def test_rot_in_an_entrys_header_is_rebuilt(build, old, new):
    cache = build()
    rot(cache, cache.entries[0].latents[0], lambda data: data.replace(old, new, 1))
    assert counts(build()) == (1, 0)


def test_an_entry_of_many_tensors_is_found_again(build):
    store, key = build().store, f"text/{'0' * 40}"
    store.write(key, {f"tensor {number}": torch.ones(1) for number in range(100)})
    assert store.has(key)


def test_a_copied_cache_is_reused(tmp_path, build):
    build()
    shutil.copytree(tmp_path / "cache", tmp_path / "copy", copy_function=shutil.copyfile)
    assert counts(cached(open_model("tiny-anima"), tmp_path / "data", tmp_path / "copy")) == (0, 0)


def test_a_full_disk_loses_nothing(tmp_path, build, monkeypatch):
    real, room = Path.write_bytes, iter(range(7))

    def write(path, data):
        if next(room, None) is None:
            real(path, data[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, data)

    with monkeypatch.context() as patch, pytest.raises(KilnError, match=r"No space left on device.*free some space"):
        patch.setattr(Path, "write_bytes", write)
        build()
    assert not list(tmp_path.glob("cache/*/.*"))
    assert counts(build()) == (2, 0)


def test_two_builders_share_a_cache(build):
    build(resolution=32)  # Imports are not what this races.
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: build(), range(2))
    assert first.digest == second.digest and all(map(first.store.read, first.needed()))


def test_a_killed_builder_loses_nothing(tmp_path):
    source, folder = pictures(tmp_path / "data", 150), tmp_path / "cache"
    with subprocess.Popen([FRAMEKILN, "cache", source, "--model", "tiny-anima", "--cache-dir", folder]) as process:
        while len(list(folder.glob("latents/*.safetensors"))) < 5 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    done = len(list(folder.glob("latents/*.safetensors")))
    cache = cached(open_model("tiny-anima"), source, folder)
    assert 5 <= done == cache.reused["latents"] < 150 and all(map(cache.store.read, cache.needed()))


def test_cancel_keeps_what_is_done_and_leaves_no_thread(tmp_path, build):
    def cancel(stage, done, total):
        if stage == "Encoding latents" and done == 2:
            raise KeyboardInterrupt

    model, dataset = open_model("tiny-anima"), build().dataset
    with pytest.raises(KeyboardInterrupt):
        build_cache(FamilyEncoders(model, CPU), dataset, tmp_path / "other", progress=cancel)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("framekiln")]
    assert counts(build_cache(FamilyEncoders(model, CPU), dataset, tmp_path / "other")) == (2, 0)


def test_pruning_removes_only_our_unused_entries(tmp_path, build):
    size = build().store.size()
    (mine := tmp_path / "cache/latents/notes.txt").write_text("mine")
    assert build(resolution=96).store.size() > size
    cache = build("tiny-anima", CacheSettings(prune=True))
    assert (counts(cache), cache.store.size(), mine.exists()) == ((0, 0), size, True)
    assert "Pruned 4 unused files" in cache.describe()


def test_a_link_in_the_cache_cannot_lead_out_of_the_roots(tmp_path, build):
    dataset = build().dataset
    (tmp_path / "allowed").mkdir()
    (tmp_path / "allowed/latents").symlink_to(tmp_path / "cache/latents")
    with pytest.raises(KilnError, match="outside the allowed"):
        build_cache(
            FamilyEncoders(open_model("tiny-anima"), CPU),
            dataset,
            tmp_path / "allowed",
            roots=Roots([tmp_path / "allowed"], "add it"),
        )


def test_the_cache_can_be_held_in_memory(tmp_path, build):
    cache = build()
    reader = BatchReader(cache, in_memory=True)
    first = reader.read(cache.entries, random.Random(0))
    shutil.rmtree(tmp_path / "cache")
    assert torch.equal(reader.read(cache.entries, random.Random(0)).latents, first.latents)


def test_prefetching_runs_a_bounded_way_ahead():
    started = []
    results = prefetched(started.append, range(1000), ahead=3)
    next(results)
    deadline = time.monotonic() + 30
    while len(started) < 2 and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(0.05)  # Lets it run too far, if it would.
    results.close()
    assert 1 < len(started) <= 4


def test_image_to_video_adds_only_the_missing_parts(tmp_path):
    model, source = open_model("tiny-hunyuan15"), clips(tmp_path / "data")
    pictures(source / "stills", 1)
    plain = cached(model, source, tmp_path / "cache")
    written = {file: file.stat().st_ino for file in tmp_path.glob("cache/*/*")}
    cache = cached(model, source, tmp_path / "cache", CacheSettings(start_frames=True))
    assert counts(cache) == (4, 0) and written == {file: file.stat().st_ino for file in written}
    assert sorted(entry.item.frames for entry in plain.entries) == [1, 9, 9, 9]
    entry = next(entry for entry in cache.entries if entry.item.frames == 9)
    start, latent = cache.store.read(entry.starts[0]), cache.store.read(entry.latents[0])["latent"]
    assert {key: tuple(value.shape) for key, value in start.items()} == {
        "start_latent": (32, 1, 4, 4),
        "vision_states": (4, 1152),
    }
    # The VAE is causal, so the clip's first latent frame is the first frame's own, scaled alike.
    torch.testing.assert_close(start["start_latent"], latent[:, :1], atol=1e-4, rtol=0)


def test_anima_refuses_start_frames(build):
    with pytest.raises(KilnError, match="Anima takes no start image"):
        build("tiny-anima", CacheSettings(start_frames=True))


@pytest.mark.gpu
def test_pinned_batches_arrive_unchanged(build):
    cache = build()
    batch = BatchReader(cache).read(cache.entries, random.Random(0))
    assert batch.pinned().latents.is_pinned()
    assert torch.equal(batch.pinned().to(torch.device("cuda")).latents.cpu(), batch.latents)


def test_an_entry_whose_header_is_nested_without_end_is_rebuilt(tmp_path):
    model = open_model("tiny-anima")
    data = pictures(tmp_path / "data", 1)
    cache = cached(model, data, tmp_path / "cache")
    with open(cache.store.path(cache.entries[0].latents[0]), "wb") as file:
        file.write((100_000).to_bytes(8, "little") + b"[" * 100_000)
    assert cached(model, data, tmp_path / "cache").encoded == {"latents": 1, "text": 0}
