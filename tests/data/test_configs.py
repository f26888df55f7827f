import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from framekiln.core.data import limits
from framekiln.core.data.batches import steps_per_epoch
from framekiln.core.data.load import fingerprint
from framekiln.core.data.notes import Notes
from framekiln.core.data.pixels import load_mask, load_pixels, pixel_key
from framekiln.core.data.sources.config import resolve
from framekiln.core.data.sources.schema import KEYS
from framekiln.core.errors import KilnError
from framekiln.core.paths import Roots

SD = "[general]\ncaption_extension = '.txt'\n[[datasets]]\nresolution = 64\n[[datasets.subsets]]\nimage_dir = 'pics'\n"
MUSUBI = "[[datasets]]\nresolution = 64\nimage_directory = 'pics'\n"


@pytest.fixture(autouse=True)
def pictures(studio):
    studio.picture("pics/a.png", "one, two")
    studio.picture("pics/b.png", "three", size=(96, 64))


def test_sd_settings_reach_the_items_and_win_over_options(studio):
    dataset = studio.config(
        """
        [general]
        caption_extension = ".txt"
        flip_aug = true
        caption_prefix = "P,"
        num_repeats = 2
        [[datasets]]
        resolution = [96, 32]
        batch_size = 3
        caption_dropout_every_n_epochs = 5
          [[datasets.subsets]]
          image_dir = "pics"
          caption_dropout_rate = 0
        [[datasets]]
          [[datasets.subsets]]
          image_dir = "pics"
          flip_aug = false
          caption_prefix = ""
        """,
        resolution=48,
        flip=True,
        trigger_word="T",
    )
    assert [
        (i.group, i.bucket, i.batch_size, i.repeats, i.flip, i.caption, i.caption_dropout, i.caption_dropout_every)
        for i in dataset.items[::2]
    ] == [(0, (96, 32), 3, 2, True, "T, P, one, two", 0.0, 5), (1, (48, 48), 1, 2, False, "T, one, two", None, 0)]
    assert steps_per_epoch(dataset.items) == 2 + 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["c.toml", "c.json", "m.jsonl"])
def test_files_from_windows_editors_give_the_clean_result(studio, name, encoding):
    text = {
        "c.toml": SD + "caption_prefix = '猫 é'\n",
        "c.json": json.dumps({"datasets": [{"subsets": [{"image_dir": "pics", "caption_prefix": "猫"}]}]}, indent=1),
        "m.jsonl": '{"image_path": "pics/a.png", "caption": "猫\u2028é"}\n\n{"image_path": "pics/b", "caption": "b"}\n',
    }[name]
    clean = studio.load(studio.text(name, text))
    assert "猫" in clean.items[0].caption and len(clean.items) == 2
    assert studio.load(studio.text(name, text.replace("\n", "\r\n").encode(encoding))) == clean


def test_ignored_and_misspelt_keys_are_named(studio):
    extra = (
        "color_aug = true\nrandom_crop = false\nnetwork_multiplier = 2\nnum_repeat = 5\nfp_1f_no_post = true\nzzz = 1"
    )
    dataset = studio.config(SD + extra)
    for name in ("color_aug", "network_multiplier", "fp_1f_no_post", "zzz"):
        assert studio.warned(dataset, name, "ignored")
    assert studio.warned(dataset, "'num_repeat'", "did you mean num_repeats?")
    assert not studio.warned(dataset, "random_crop")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (SD + "num_repeats = 1000000000000", "num_repeats = .* in dataset 1, subset 1: make it a whole number"),
        (SD + "num_repeats = true", "num_repeats"),
        (SD + "num_repeats = '3'", "without quotes"),
        (f"```toml\n{SD}```", "remove the ```"),
        (SD + "resolution = [64, 1000000]", "resolution"),
        (SD + "caption_dropout_rate = nan", "caption_dropout_rate"),
        (SD + "flip_aug = 'false'", "true or false"),
        (SD + "caption_extension = '/../../secret'", "file extension"),
        (SD + "image_directory = 'pics'", "its own dataset"),
        (SD.replace("image_dir", "img_dir"), "meant to be image_dir"),
        (SD.replace("datasets", "dataset"), "meant to be datasets"),
        (SD.replace("datasets.subsets", "subsets"), r"\[\[datasets.subsets\]\]"),
        (SD.replace("'pics'", "'gone'"), "no such folder"),
        (SD.replace("'pics'", "'.'"), "only folders"),
        (SD.replace("'pics'", r'"C:\Users\pics"'), "line 6.*backslash"),
        (SD.replace("'pics'", r'"D:\new\train"'), "control character"),
        (SD.replace("'pics'", "“pics”"), "straight quotes"),
        ("learning_rate = 1e-4", "not the training settings"),
        ("datasets = 3", "list of tables"),
        ("", "is empty"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (limits.MAX_CONFIG_BYTES + 1), "too large"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_config_is_one_sentence_naming_the_file(studio, toml, message):
    with pytest.raises(KilnError, match=message) as error:
        studio.config(toml)
    assert "dataset.toml" in str(error.value) and "\n" not in str(error.value)


def test_an_epoch_of_absurd_length_is_refused(studio):
    with pytest.raises(KilnError, match="lower the repeats"):
        studio.config(f"{MUSUBI}num_repeats = {limits.MAX_REPEATS}\n" * 101)


def test_caption_extension_is_preferred_and_txt_is_a_named_fallback(studio):
    studio.text("pics/a.tags", "from tags")
    dataset = studio.config(SD.replace("'.txt'", "'tags'"))
    assert [item.caption for item in dataset.items] == ["from tags", "three"]
    assert studio.warned(dataset, "No .tags file", ".txt")
    assert studio.warned(studio.config(MUSUBI), "No caption_extension", ".txt")


@pytest.mark.parametrize(
    ("written", "guessed"),
    [(r".\pics\\", False), (r"D:\lora\pics", True), ("/no/such/place/pics", True), (r"E:\x\set\pics", True)],
)
def test_paths_from_other_machines_resolve_beside_the_config(studio, written, guessed):
    dataset = studio.config(SD.replace("pics", written), roots=Roots([studio.root], "add a root"))
    assert len(dataset.items) == 2 and studio.warned(dataset, "was not found") == guessed


def test_relative_paths_may_start_at_the_working_directory_or_above_the_config(studio, monkeypatch):
    assert studio.warned(studio.load(studio.text("configs/a.toml", SD)), "was not found")
    monkeypatch.chdir(studio.root)
    assert not studio.warned(studio.load(studio.text("a/b/c/d/a.toml", SD)), "was not found")


@pytest.mark.parametrize(("train", "expected"), [(5, [4, 3, 3]), (2, [2, 2])])
def test_regularisation_matches_the_training_count(studio, train, expected):
    for name in "xyz":
        studio.picture(f"reg/{name}.png", None)
    reg = "[[datasets.subsets]]\nimage_dir = 'reg'\nis_reg = true\nclass_tokens = 'dog'\nnum_repeats = 2\n"
    dataset = studio.config(f"{SD}num_repeats = {train}\n{reg}prior_loss_weight = 0.5")
    assert [(i.repeats, i.loss_weight, i.caption) for i in dataset.items[2:]] == [(n, 0.5, "dog") for n in expected]
    assert len(dataset.skipped) == 3 - len(expected)


def test_a_folder_named_twice_in_one_dataset_counts_once(studio):
    dataset = studio.config(SD + "[[datasets.subsets]]\nimage_dir = './pics'")
    assert len(dataset.items) == 2 and studio.warned(dataset, "twice")


def test_validation_leaking_into_another_dataset_is_named(studio):
    assert studio.warned(studio.config(f"{MUSUBI}{MUSUBI}validation_split = 0.5"), "trained on in another")


def test_sd_bucket_limits_are_never_hidden(studio):
    buckets = "enable_bucket = true\nresolution = {}\n"
    assert studio.warned(studio.config(SD + buckets.format(1024)), "max_bucket_reso = 1024 shrinks")
    assert studio.config(SD + buckets.format(1536)).items[0].bucket == (1536, 1536)
    small = studio.config(SD + buckets.format(64) + "bucket_reso_steps = 8")
    assert [item.bucket for item in small.items] == [(64, 64), (80, 48)] and studio.warned(small, "becomes 16")
    assert studio.reasons(studio.config(SD + "skip_image_resolution = 64")) == {"a.png": "too small"}


def test_interpolation_changes_pixels_and_key(studio):
    studio.picture("pics/a.png", image=Image.fromarray(np.eye(32, dtype=np.uint8) * 255))
    smooth, sharp = (studio.config(SD + extra).items[0] for extra in ("", "resize_interpolation = 'nearest'"))
    assert len(np.unique(load_pixels(sharp))) == 2 < len(np.unique(load_pixels(smooth)))
    assert pixel_key(smooth) != pixel_key(sharp)


def test_mask_pictures_weigh_the_loss(studio):
    mask = np.zeros((64, 96, 3), np.uint8)
    mask[:, :48, 0] = 255
    studio.picture("masks/b.bmp", None, image=Image.fromarray(mask))
    studio.picture("pics/c.png")
    studio.picture("masks/c.png", None, size=(64, 32))
    dataset = studio.config(SD + "conditioning_data_dir = 'masks'")
    assert np.array_equal(load_mask(dataset.items[0]), mask[:, 16:80, 0])
    assert studio.reasons(dataset) == {"a.png": "no mask", "c.png": "bad mask"}


def test_sd_metadata_joins_tags_and_names_what_is_missing(studio):
    rows = {"a": {"caption": "cap", "tags": "t1, t2", "image_size": [1, 1]}, r"C:\old\b.png": {"tags": "t3"}, "c": {}}
    studio.text("meta.json", json.dumps(rows))
    dataset = studio.config(SD + "metadata_file = 'meta.json'")
    assert [(item.caption, item.size) for item in dataset.items] == [("cap, t1, t2", (64, 64)), ("t3", (96, 64))]
    assert studio.reasons(dataset) == {"c": "not found"}


def test_musubi_lists_and_cache_directories(studio):
    studio.text("lists/a.jsonl", '{"image_path": "pics/a.png", "caption": "listed", "captoin": 1}\n')
    listed = "[[datasets]]\nimage_jsonl_file = 'lists/a.jsonl'\ncache_directory = 'cache/a'\n"
    dataset = studio.config(listed + MUSUBI + r"cache_directory = 'D:\gone'")
    assert [(item.caption, item.bucket, item.cache_directory) for item in dataset.items[:2]] == [
        ("listed", (960, 544), studio.root / "cache/a"),
        ("one, two", (64, 64), None),
    ]
    assert studio.warned(dataset, "captoin (did you mean caption?)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"image_path": "a"}\n\n{"image_path": }', "line 3"),
        ('{"image_path": "a"}\n{"caption": "b"}', "Entry 2 .* names no file"),
        ('{"image_path": "a", "caption": 3}', "text in quotes"),
        ("[" * 100_000, "nested too deeply"),
        ("3", "no table or list"),
        ('{"image_path": "a", }', "remove the comma"),
        ('// pictures\n{"image_path": "a"}', "remove the comment"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_metadata_says_where(studio, text, message):
    with pytest.raises(KilnError, match=message):
        studio.load(studio.text("m.jsonl", text))


@given(st.lists(st.none() | st.integers(0, 9), min_size=3, max_size=3))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_the_innermost_value_wins_even_if_it_is_zero(values):
    general, dataset, subset = ({} if value is None else {"keep_tokens": value} for value in values)
    document = {"general": general, "datasets": [{**dataset, "subsets": [{"image_dir": "x", **subset}]}]}
    [section] = resolve(document, Path("c.toml"), Notes(Path()))
    assert section.settings.get("keep_tokens") == next((v for v in reversed(values) if v is not None), None)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.just("pics"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)
NAMES = [*KEYS, "subsets", "general", "datasets", "image_path", "video_path", "caption", "tags", "pics/a.png"]
TABLES = st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2)
DOCUMENTS = st.one_of(
    st.builds(lambda a, b: {"general": a, "datasets": [{"subsets": [{"image_dir": "pics", **b}]}]}, TABLES, TABLES),
    st.builds(lambda a: {"datasets": [{"image_directory": "pics", **a}]}, TABLES),
    st.builds(lambda a: [{"image_path": "pics/a.png", "caption": "a", **a}], TABLES),
    TABLES,
)


@given(DOCUMENTS)
@settings(max_examples=200, suppress_health_check=list(HealthCheck))
def test_any_document_gives_a_sound_dataset_or_one_sentence(studio, document):
    source, roots = studio.text("any.json", json.dumps(document)), Roots([studio.root], "add a root")
    assert fingerprint(source, roots)
    with suppress(KilnError):
        for item in studio.load(source, video=True, roots=roots).items:
            assert min(item.bucket) >= 16 and item.bucket[0] % 16 == item.bucket[1] % 16 == 0
            assert item.repeats >= 1 and item.variants


@given(st.integers(0, len(SD)), st.integers(0, 5), st.binary(max_size=4))
@settings(suppress_health_check=list(HealthCheck))
def test_a_damaged_toml_loads_or_names_the_folder(studio, start, length, junk):
    data = SD.encode()
    try:
        assert studio.config(data[:start] + junk + data[start + length :], roots=Roots([studio.root], "add")).items
    except KilnError as error:
        assert str(studio.root) in str(error)
