"""References, class captions and several resolutions, from the files to a batch."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch
from kit import cached, command, pictures
from PIL import Image

from framekiln.core.cache.batch import BatchReader
from framekiln.core.cache.builder import build_cache
from framekiln.core.cache.check import check_cache
from framekiln.core.data.load import load_dataset
from framekiln.core.families.opening import open_model
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec

RED, LIME, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


class Verbatim:
    """`Encoders` of an edit model, whose entries are the pixels and the letters themselves."""

    title, tile = "the verbatim model", 0

    def __init__(self, seen_by_text):
        self.media = MediaSpec(32, references=2, seen_by_text=seen_by_text)

    def fitting_tile(self, frames, height, width):
        return self.tile

    def check(self, kinds):
        assert "start" not in kinds

    def identity(self, kind):
        return kind

    def latent_shape(self, frames, height, width):
        return 3, frames, height, width

    def condition_widths(self):
        return {}

    def token_count(self, text):
        return len(text["letters"])

    def encoder(self, kind, progress, report):
        return nullcontext(getattr(self, kind))

    def decoder(self, progress, report=None):
        return nullcontext(lambda latent: latent.movedim(0, -1) / 255)

    def latents(self, pixels):
        return {"latent": pixels.movedim(-1, 0).float()}

    def start(self, given):
        return {"references": torch.cat(given.references).float()}

    def text(self, text, given=None):
        return {"letters": torch.tensor([0, *text.encode()])} | (self.start(given) if given else {})


@pytest.fixture(params=[(), ("references",)], ids=["through the VAE", "through the text encoder"])
def encoders(request):
    return Verbatim(request.param)


@pytest.fixture
def paint(tmp_path):
    def paint(name, colour):
        """The left half, so that a mirror image shows."""
        image = Image.new("RGB", (32, 32))
        image.paste(colour, (0, 0, 16, 32))
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)

    for stem, colours in {"a": (RED, LIME, BLUE), "b": (LIME, BLUE, RED)}.items():
        for name, colour in zip((f"{stem}.png", f"ref/{stem}_0.png", f"ref/{stem}_1.png"), colours, strict=True):
            paint(name, colour)
        (tmp_path / f"data/{stem}.txt").write_text("sks in paint")
    return paint


@pytest.fixture
def build(encoders, paint, tmp_path):
    def build(**options):
        dataset = load_dataset(DatasetOptions(tmp_path / "data", **options), encoders.media)
        return build_cache(encoders, dataset, tmp_path / "cache")

    return build


def said(condition):
    return bytes(condition["letters"][1:].tolist()).decode()


def test_a_batch_has_the_references_in_order_with_any_caption_and_mirrored_with_the_target(build):
    cache = build(flip=True, trigger_word="sks", class_word="dog | a cat|")
    drawn = set()
    for seed in range(64):
        batch = BatchReader(cache).read(cache.entries[:1], random.Random(seed), dropout=0.5, epoch=0)
        [own], [twin] = batch.conditions, batch.class_conditions
        column = 0 if batch.latents[0, 0, 0, 0, 0] else -1
        for condition in (own, twin):
            assert condition["references"][:, 0, column].tolist() == [list(LIME), list(BLUE)]
        drawn.add((column, said(own), said(twin)))
    assert drawn == set(itertools.product((0, -1), ("sks in paint", ""), ("dog in paint", "a cat in paint")))


def test_another_reference_is_other_data_and_only_its_pair_is_encoded_again(build, paint, tmp_path):
    first = build()
    (tmp_path / "data/ref").rename(tmp_path / "data/control")
    moved = build()
    assert moved.digest == first.digest and not any(moved.encoded.values())
    digests = {first.digest}
    for colours in ((BLUE, LIME), (BLUE, RED)):
        for number, colour in enumerate(colours):
            paint(f"control/a_{number}.png", colour)
        cache = build()
        assert cache.entries[0].latents == first.entries[0].latents and cache.entries[1].texts == first.entries[1].texts
        [condition] = BatchReader(cache).read(cache.entries[:1], random.Random(0)).conditions
        assert condition["references"][:, 0, 0].tolist() == list(map(list, colours))
        assert sum(cache.encoded.values()) <= 1
        digests.add(cache.digest)
    assert len(digests) == 3


def test_another_class_word_is_other_data(build):
    assert len({build(trigger_word="sks", class_word=word).digest for word in ("", "dog", "cat")}) == 3


def test_the_check_shows_pairs_and_finds_another_pairs_references(build, encoders):
    cache = build()
    verdict = check_cache(encoders, cache)
    assert verdict.passed
    sources = [verdict.sheet.getpixel((verdict.sheet.width * (4 * cell + 1) // 24, 100)) for cell in range(6)]
    assert sources == [LIME, BLUE, RED, BLUE, RED, LIME]

    mine, other = ((entry.starts or entry.texts)[0] for entry in cache.entries)
    cache.store.write(mine, cache.store.read(other))
    verdict = check_cache(encoders, cache)
    assert not verdict.passed and "a.png: its cached references differs" in verdict.describe()


def test_a_further_resolution_encodes_only_its_own_latents_and_trains(tmp_path, capsys):
    model, data = open_model("tiny-anima"), pictures(tmp_path / "data", 2)
    cached(model, data, tmp_path / "cache", resolution=64)
    cache = cached(model, data, tmp_path / "cache", resolutions="32, 64")
    assert (cache.encoded, cache.reused) == ({"latents": 2, "text": 0}, {"latents": 2, "text": 4})
    flags = ("--model", "tiny-anima", "--cache-dir", tmp_path / "cache", "--run", tmp_path / "run", "--steps", 4)
    command(capsys, "train", data, *flags, "--resolutions", "32,64")
    assert "other data" in command(capsys, "train", data, *flags, "--resolution", 64, status=2)
