"""The dataset configs of OneTrainer, ai-toolkit and diffusion-pipe."""

import json
import re

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from framekiln.core.data.load import fingerprint
from framekiln.core.data.report import as_json, describe
from framekiln.core.errors import KilnError
from framekiln.core.paths import Roots

JOB = """
job: extension
config:
  name: mira
  process:
    - type: sd_trainer
      trigger_word: m1ra
      network: {type: lora, linear: 16}
      train: {batch_size: 2, lr: 1e-4}
      datasets:
        - folder_path: 'D:\\lora\\pics'
          caption_ext: txt
          caption_dropout_rate: 5e-2
          default_caption: a [trigger]
          mask_path: masks
          resolution: [32, 64]
          num_repeats: 3
          flip_x: true
          flip_y: true
        - {folder_path: others, is_reg: true, resolution: 48, loss_multiplier: 0.5}
"""
PIPE = """
resolutions = [32, [128, 32]]
enable_ar_bucket = true
num_ar_buckets = 7
num_repeats = 2
[[directory]]
path = 'pics'
mask_path = 'masks'
caption_prefix = 'style, '
[[directory]]
path = 'others'
num_repeats = 5
resolutions = [48]
enable_ar_bucket = false
"""
CONCEPTS = [
    {
        "name": "mira",
        "path": "pics",
        "enabled": True,
        "type": "STANDARD",
        "include_subdirectories": True,
        "balancing": 3.0,
        "balancing_strategy": "REPEATS",
        "loss_weight": 0.5,
        "image": {"enable_random_flip": True, "enable_crop_jitter": True, "enable_random_hue": False},
        "text": {"prompt_source": "sample", "tag_delimiter": ","},
    },
    {"name": "held", "path": "others", "type": "VALIDATION", "text": {"prompt_source": "filename"}},
    {"name": "old", "path": "gone", "enabled": False},
]


@pytest.fixture(autouse=True)
def pictures(studio):
    studio.picture("pics/a.png", "[trigger] waves\nsmiling {a|b}")
    studio.picture("pics/deep/b.png", None)
    studio.picture("masks/a.jpg", None)
    studio.picture("others/c.png", "a girl", size=(96, 64))


def rows(dataset, *fields):
    return [(item.path.name, *(getattr(item, field) for field in fields)) for item in dataset.items]


def load(studio, name, document, **options):
    return studio.load(studio.text(name, document if isinstance(document, str) else json.dumps(document)), **options)


@pytest.mark.parametrize("name", ["job.yaml", "job.yml", "job.json"])
def test_an_ai_toolkit_job(studio, name):
    document = yaml.safe_load(JOB.replace("5e-2", "0.05")) if name == "job.json" else JOB
    dataset = load(studio, name, document)
    assert rows(dataset, "bucket", "repeats", "caption", "loss_weight") == [
        ("a.png", (32, 32), 3, "m1ra waves\nsmiling {a|b}", 1),
        ("b.png", (32, 32), 3, "a m1ra", 1),
        ("a.png", (64, 64), 3, "m1ra waves\nsmiling {a|b}", 1),
        ("b.png", (64, 64), 3, "a m1ra", 1),
        ("c.png", (48, 48), 12, "a girl", 0.5),
    ]
    first, second = dataset.items[:2]
    assert (first.batch_size, first.flip, first.caption_dropout, first.mask.path.name) == (2, True, 0.05, "a.jpg")
    assert second.mask is None and dataset.options.trigger_word == "m1ra"
    assert all(studio.warned(dataset, "not used", key) for key in ("flip_y", "train.lr", "network.linear"))
    assert not studio.warned(dataset, "not used", "flip_x")
    assert studio.warned(load(studio, name, document, trigger_word="other"), "m1ra", "other")


def test_a_diffusion_pipe_dataset(studio):
    dataset = load(studio, "dataset.toml", PIPE, trigger_word="T")
    assert rows(dataset, "bucket", "repeats") == [
        ("a.png", (32, 32), 2),
        ("a.png", (64, 64), 2),
        ("c.png", (48, 48), 5),
    ]
    assert dataset.items[0].caption.startswith("style, T waves") and dataset.items[0].mask.path.name == "a.jpg"
    assert studio.warned(dataset, "not used", "num_ar_buckets") and not studio.warned(dataset, "num_repeats")


def test_diffusion_pipe_gives_a_clip_the_longest_frame_bucket_that_it_fills(studio):
    for length in (3, 6, 12):
        studio.clip(f"clips/{length}.mp4", length)
    dataset = load(studio, "a.toml", "frame_buckets = [1, 5, 9]\n[[directory]]\npath = 'clips'", video=True)
    assert rows(dataset, "frames") == [("12.mp4", 9), ("6.mp4", 5)]
    assert studio.reasons(dataset) == {"3.mp4": "too short"}


@pytest.mark.parametrize("document", [CONCEPTS, {"concepts": CONCEPTS, "learning_rate": 1e-4}])
def test_onetrainers_concepts(studio, document):
    dataset = load(studio, "concepts.json", document, trigger_word="T")
    assert rows(dataset, "subset", "repeats", "loss_weight", "flip", "validation", "variants") == [
        ("a.png", "mira", 3, 0.5, True, False, ("T waves", "T, smiling {a|b}")),
        ("b.png", "mira", 3, 0.5, True, False, ("T",)),
        ("c.png", "held", 1, 1, False, True, ("T, c",)),
    ]
    assert all(studio.warned(dataset, "not used", key) for key in ("enable_crop_jitter", "enable_random_hue"))
    assert studio.warned(dataset, "old") and studio.warned(dataset, "learning_rate") == isinstance(document, dict)


@pytest.mark.parametrize(
    ("balancing", "strategy", "repeats"),
    [(1.5, "REPEATS", [1, 2, 1]), (0.25, "REPEATS", [1, 1, 4]), (7, "SAMPLES", [3, 4, 1]), (1, "SAMPLES", [1, 1, 2])],
)
def test_balancing_keeps_the_concepts_shares_and_every_picture(studio, balancing, strategy, repeats):
    first = CONCEPTS[0] | {"balancing": balancing, "balancing_strategy": strategy}
    dataset = load(studio, "concepts.json", [first, {"name": "b", "path": "others"}])
    assert [item.repeats for item in dataset.items] == repeats


def test_onetrainers_own_settings_for_masks_size_and_prompts(studio):
    studio.picture("others/c-masklabel.png", None, size=(96, 64))
    studio.text("prompts.txt", "one\ntwo\n")
    concept = {"path": "others", "repeats": 2, "text": {"prompt_source": "concept", "prompt_path": "prompts.txt"}}
    for masked in (True, False):
        document = {"concepts": [concept], "masked_training": masked, "resolution": "32,96x32"}
        dataset = load(studio, "config.json", document)
        assert rows(dataset, "bucket", "repeats", "variants") == [
            ("c.png", (32, 32), 2, ("one", "two")),
            ("c.png", (96, 32), 2, ("one", "two")),
        ]
        assert (dataset.items[0].mask is not None) == masked


MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", JOB.replace("num_repeats: 3", "num_repeats: many"), "num_repeats = 'many' in dataset 1"),
        ("a.yaml", JOB.replace("flip_y", "invert_mask"), "invert_mask"),
        ("a.yaml", JOB.replace("'D:\\lora\\pics'", '"C:\\Users\\pics"'), "line 11.*backslash"),
        ("a.yaml", JOB.replace("  name", "\tname"), "line 4.*tab"),
        ("a.yaml", JOB.replace("job: ", "job:\xa0"), "non-breaking"),
        ("a.yaml", "job: extract\nconfig: {process: [{type: locon}]}", "no datasets"),
        ("a.yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", MERGE_BOMB, "over 10,000 keys|not an ai-toolkit job"),  # Newer PyYAML folds such merges.
        ("a.yaml", "".join(f"k{number}:\n" for number in range(10_001)), "over 10,000 keys"),
        ("a.yaml", "- 1", "ai-toolkit"),
        ("a.toml", PIPE.replace("path = 'others'", ""), "no path in directory 2"),
        ("a.toml", "dataset = 'sets/mira.toml'\n[model]\ntype = 'wan'", "diffusion-pipe.*sets/mira.toml"),
        ("a.json", '{"concepts": null, "concept_file_name": "x/mira.json"}', "OneTrainer.*x/mira.json"),
        ("a.json", '[{"id": "a", "type": "local", "instance_data_dir": "pics"}]', "SimpleTuner"),
        ("a.json", json.dumps(CONCEPTS[2:]), "no concept"),
    ],
    ids=range(15),
)
def test_a_config_that_cannot_be_used_says_why(studio, name, text, message):
    with pytest.raises(KilnError, match=message) as error:
        load(studio, name, text)
    assert name in str(error.value) and "\n" not in str(error.value)


def sound_or_one_sentence(studio, name, content):
    source, roots = studio.text(name, content), Roots([studio.root], "add a root")
    assert fingerprint(source, roots)
    try:
        dataset = studio.load(source, video=True, roots=roots)
    except KilnError as error:
        assert str(error).endswith(".") and "\n" not in str(error) and len(str(error)) < 1500
        return
    assert describe(dataset) and json.dumps(as_json(dataset), allow_nan=False)
    for item in dataset.items:
        assert item.repeats >= 1 and item.bucket[0] % 16 == item.bucket[1] % 16 == 0 < min(item.bucket)
        assert item.variants and "".join(item.variants).encode() is not None


SAMPLES = {
    "job.yaml": JOB,
    "pipe.toml": PIPE,
    "sd.toml": (
        "[general]\nresolution = [64, 32]\nenable_bucket = true\nbucket_reso_steps = 16\n"
        "[[datasets]]\nvalidation_split = 0.5\n[[datasets.subsets]]\nimage_dir = 'pics'\nnum_repeats = 2\n"
        "conditioning_data_dir = 'masks'\n[[datasets.subsets]]\nimage_dir = 'others'\nis_reg = true\n"
    ),
    "musubi.toml": "[[datasets]]\nimage_directory = 'pics'\nresolution = 64\ncache_directory = 'cache'\n",
    "concepts.json": json.dumps(CONCEPTS),
    "config.json": json.dumps({"concepts": CONCEPTS, "resolution": "32,64", "masked_training": True}),
    "rows.csv": 'file_name,text\npics/a.png,"one, two"\nothers/c.png,three\n',
    "rows.jsonl": '{"image": "pics/a.png", "prompt": ["one", "two"], "tags": "three"}\n',
}
ODD = ["", "null", "true", "0", "-1", "1e-300", "1e999", "9" * 400, "nan", "[]", "{}", "[[]]", "[0]", '{"a": 1}', '""']
ODD += ['"pics"', '"."', '"../.."', '"\\ud800"', '"a\\nb"', "2024-13-01", "&a [*a]", "!!bool x", '"', ","]
TOKEN = re.compile(r"""'[^'\n]*'|"[^"\n]*"|\[[^][{}\n]*\]|\{[^{}\n]*\}|[\w./-]+""")
QUICK = settings(max_examples=60, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("name", SAMPLES)
@given(data=st.data())
@QUICK
def test_any_value_in_any_place_gives_a_dataset_or_one_sentence(studio, name, data):
    text = SAMPLES[name]
    start, end = data.draw(st.sampled_from([token.span() for token in TOKEN.finditer(text)]))
    sound_or_one_sentence(studio, name, text[:start] + data.draw(st.sampled_from(ODD)) + text[end:])


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_give_a_dataset_before_they_are_damaged(studio, name):
    assert "a.png" in studio.names(load(studio, name, SAMPLES[name]))


@given(st.sampled_from(list(SAMPLES)), st.floats(0, 1), st.integers(0, 30), st.binary(max_size=4))
@QUICK
def test_any_damage_gives_a_dataset_or_one_sentence(studio, name, place, length, junk):
    data = SAMPLES[name].encode()
    start = int(place * len(data))
    sound_or_one_sentence(studio, name, data[:start] + junk + data[start + length :])
