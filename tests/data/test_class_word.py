"""The captions for output preservation."""

import json

import pytest

from framekiln.core.data.report import as_json, describe
from framekiln.core.errors import KilnError


def job(studio, train, **process):
    process |= {"train": train, "datasets": [{"folder_path": "pics"}]}
    return studio.text("job.json", json.dumps({"config": {"process": [process]}}))


@pytest.mark.parametrize(
    ("caption", "twin"),
    [
        ("on a beach", "dog\\1, on a beach"),
        ("a [trigger] meets sks.", "a dog\\1 meets dog\\1."),
        ("asks for sks-like tasks", "dog\\1, asks for sks-like tasks"),
        ("海辺のsksです", "海辺のdog\\1です"),
        ("", "dog\\1"),
    ],
)
def test_the_class_word_stands_wherever_the_trigger_word_does(studio, caption, twin):
    studio.picture("a.png", caption)
    dataset = studio.load(trigger_word="sks", class_word=" dog\\1, ", allow_uncaptioned=True)
    assert dataset.items[0].class_variants == (twin,) and as_json(dataset)["items"][0]["class_variants"] == [twin]
    assert "Output preservation: 1 item" in describe(dataset)


def test_each_variant_has_its_twin_and_regularisation_pictures_have_none(studio):
    studio.picture("a.png", "one, two, sks, three, four")
    studio.picture("reg/b.png", "a dog")
    options = {"trigger_word": "sks", "shuffle_tags": True, "tag_dropout": 0.3}
    plain, (item, regular) = studio.load(**options).items[0], studio.load(class_word="dog", **options).items
    assert item.variants == plain.variants and len(set(item.variants)) > 3
    assert item.class_variants == tuple(variant.replace("sks", "dog") for variant in item.variants)
    assert plain.class_variants == regular.class_variants == ()


@pytest.mark.parametrize(("trigger", "message"), [("", "give a trigger_word"), ("dog", "holds the trigger word")])
def test_a_class_word_that_cannot_work_is_refused(studio, trigger, message):
    studio.picture("a.png")
    with pytest.raises(KilnError, match=message):
        studio.load(trigger_word=trigger, class_word="a dog")


def test_ai_toolkits_class_counts_when_its_switch_is_on(studio):
    studio.picture("pics/a.png", "sitting")
    train = {"diff_output_preservation": True, "diff_output_preservation_class": "dog"}
    dataset = studio.load(job(studio, train, trigger_word="sks"), class_word="cat")
    assert dataset.items[0].class_variants == ("dog, sitting",) and studio.warned(dataset, "class word", "cat")
    assert not studio.warned(dataset, "not used")
    off = studio.load(job(studio, train | {"diff_output_preservation": False}, trigger_word="sks"))
    assert not off.items[0].class_variants and studio.warned(off, "not used", "diff_output_preservation_class")
    untriggered = studio.load(job(studio, train))
    assert not untriggered.items[0].class_variants and studio.warned(untriggered, "no output preservation", "pics")
    assert studio.warned(studio.load(job(studio, {"diff_output_preservation": True})), "class_word")


def test_preservation_by_other_pictures_is_named_with_what_to_use(studio):
    studio.picture("pics/a.png")
    studio.picture("dogs/b.png")
    sd = studio.config(
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'pics'\n[[datasets.subsets]]\nimage_dir = 'dogs'\n"
        "is_reg = true\ncustom_attributes.diff_output_preservation = true"
    )
    concepts = [{"name": "a", "path": "pics"}, {"name": "b", "path": "dogs", "type": "PRIOR_PREDICTION"}]
    for dataset in (sd, studio.load(studio.text("concepts.json", json.dumps(concepts)))):
        assert [item.regularisation for item in dataset.items] == [False, True] and studio.warned(dataset, "class_word")
