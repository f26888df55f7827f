"""Folders as other trainers' users lay them out."""

import json

import numpy as np
import pytest
from PIL import Image

from framekiln.core.data.pixels import load_mask
from framekiln.core.data.report import as_json, describe
from framekiln.core.data.sheet import contact_sheet
from framekiln.core.errors import KilnError


def captions(dataset):
    return {item.path.name: item.caption for item in dataset.items}


@pytest.mark.parametrize("mask", ["a-masklabel.png", "A-MaskLabel.PNG", "a-masklabel1.png", "a.jpg-masklabel.png"])
@pytest.mark.parametrize("config", [None, "[[datasets]]\nresolution = 64\nimage_dir = 'pics'"])
def test_onetrainers_masks_weigh_the_loss_and_are_not_trained_on(studio, mask, config):
    weights = np.tri(64, dtype=np.uint8) * 255
    studio.picture("pics/a.jpg")
    studio.picture("pics/b.jpg")
    studio.picture(f"pics/{mask}", None, image=Image.fromarray(weights))
    for name in ("a-masklabel2.png", "a-condlabel.png", "gone-masklabel.png"):
        studio.picture(f"pics/{name}", "a tagger captions everything")
    dataset = studio.config(config) if config else studio.load()
    assert studio.names(dataset) == ["a.jpg", "b.jpg"] and studio.warned(dataset, "-masklabel", "pics")
    assert np.array_equal(load_mask(dataset.items[0]), weights) and dataset.items[1].mask is None
    assert set(studio.reasons(dataset)) == {"a-masklabel2.png", "a-condlabel.png", "gone-masklabel.png"}


@pytest.mark.parametrize("name", ["a_mask.png", "a.mask.png", "control/a.png", "_controls/a.depth.jpg"])
def test_what_looks_like_a_mask_or_control_is_left_out_with_advice(studio, name):
    studio.picture("5_x/a.png")
    path = studio.picture(f"5_x/{name}", None)
    dataset = studio.load()
    [skipped] = dataset.skipped
    assert len(dataset.items) == 1 and path.is_relative_to(skipped.path)


def test_pictures_of_masks_are_trained_on(studio):
    studio.picture("a.png")
    studio.picture("a_mask.png", "wearing a mask")
    studio.picture("venetian_mask.png", None)
    studio.picture("masks/carnival.png", None)
    assert len(studio.load().items) == 4


@pytest.mark.parametrize(
    "folder",
    ["reg", "REG/girl", "reg_data", "reg_images/1_girl", "reg-imgs", "Regularization Images", "class_images", "正则化"],
)
def test_regularisation_folders_go_by_their_usual_names(studio, folder):
    studio.picture("img/3_mira girl/a.png", "smiling")
    studio.picture(f"{folder}/r.png", "a girl")
    items = {item.path.name: item for item in studio.load(trigger_word="m1ra").items}
    assert (items["r.png"].regularisation, items["r.png"].caption, items["r.png"].repeats) == (True, "a girl", 3)
    assert not items["a.png"].regularisation


@pytest.mark.parametrize(
    ("folder", "doubted"), [("1_reg", True), ("girl_reg", True), ("class", True), ("regina", False), ("classic", False)]
)
def test_a_name_that_may_mean_regularisation_is_trained_on_and_named(studio, folder, doubted):
    studio.picture(f"{folder}/a.png")
    dataset = studio.load()
    assert not dataset.items[0].regularisation and studio.warned(dataset, "regularisation", folder) == doubted


def test_regularisation_alone_is_one_sentence(studio):
    studio.picture("reg/a.png")
    with pytest.raises(KilnError, match="only regularisation pictures"):
        studio.load()
    assert not studio.load("reg").items[0].regularisation


def test_spare_regularisation_pictures_take_one_line_below_real_faults(studio):
    studio.picture("img/2_mira/a.png")
    studio.picture("img/6_hat/b.png")
    studio.text("zoo/broken.png", b"x")
    for number in range(20):
        studio.picture(f"reg/1_girl/{number}.png", None)
    dataset = studio.load()
    text = describe(dataset)
    assert text.count("not needed:") == 1 and text.index("broken.png") < text.index("12 files, not needed")
    assert "6_hat: 1 file, 6 samples (38%)" in text and "1_girl, regularisation: 8 files, 8 samples (50%)" in text
    assert [(row["name"], row["samples"]) for row in as_json(dataset)["concepts"]] == [
        ("2_mira", 2),
        ("6_hat", 6),
        ("1_girl", 8),
    ]


def test_regularisation_pictures_leave_the_sheet_to_the_training_pictures(studio):
    for number in range(7):
        studio.picture(f"img/9_mira/{number}.png", image=Image.new("RGB", (64, 64), (255, number, 0)))
    for number in range(30):
        studio.picture(f"reg/1_girl/{number}.png", image=Image.new("RGB", (64, 64), (0, number, 255)))
    sheet = contact_sheet(studio.load(), limit=8)
    shown = [colour for count, colour in sheet.getcolors(sheet.width * sheet.height) if count == 192**2]
    assert sorted(colour[0] for colour in shown) == [0] + [255] * 7


@pytest.mark.parametrize(
    ("written", "trigger", "trained"),
    [
        ("photo of [trigger] on a bench", "m1ra", "photo of m1ra on a bench"),
        ("[Trigger], [name]'s hat", "m1ra", "m1ra, m1ra's hat"),
        ("[trigger] waves", r"a\1", r"a\1 waves"),
        ("photo of m1ra.", "m1ra", "photo of m1ra."),
        ("1girl, m1ra, smile", "m1ra", "1girl, m1ra, smile"),
        ("公园里的米拉在笑", "米拉", "公园里的米拉在笑"),
        ("a bobcat, cat_ears, cat-like", "cat", "cat, a bobcat, cat_ears, cat-like"),
        (r"1girl, mira \(star saga\), \\(x\\), a\b", "", r"1girl, mira (star saga), (x), a\b"),
        (r"mira \(saga\), smile", "mira (saga)", "mira (saga), smile"),
        ("smile, mira (saga)", r"mira \(saga\)", "smile, mira (saga)"),
    ],
)
def test_captions_are_trained_as_a_prompt_would_be_read(studio, written, trigger, trained):
    studio.picture("a.png", written)
    assert studio.load(trigger_word=trigger).items[0].variants == (trained,)
    for variant in studio.load(trigger_word=trigger, shuffle_tags=True).items[0].variants:
        assert sorted(variant.split(", ")) == sorted(trained.split(", "))


def test_a_placeholder_without_a_trigger_word_is_removed_and_named(studio):
    studio.picture("a.png", "[trigger], photo of [trigger] smiling, [trigger], park")
    studio.picture("reg/r.png", "a [trigger] girl")
    dataset = studio.load()
    assert captions(dataset) == {"a.png": "photo of smiling, park", "r.png": "a girl"}
    assert studio.warned(dataset, "[trigger]", "trigger word", "a.png")
    assert captions(studio.load(trigger_word="m1ra"))["r.png"] == "a girl"


@pytest.mark.parametrize(
    ("name", "content", "variants"),
    [
        ("a.json", {"caption": "mira", "width": 64}, ("mira",)),
        ("a.png.json", {"prompt": "mira", "tags": ["a", "b"]}, ("mira, a, b",)),
        ("a.json", "mira", ("mira",)),
        ("a.json", {"captions": ["mira {x}", "a\ngirl"]}, ("mira {x}", "a girl")),
    ],
)
def test_json_beside_a_picture_is_its_caption(studio, name, content, variants):
    studio.picture("5_x/a.png", None)
    studio.text(f"5_x/{name}", json.dumps(content))
    assert studio.load().items[0].variants == variants
    studio.text("5_x/a.txt", "plain")
    dataset = studio.load()
    assert captions(dataset) == {"a.png": "plain"} and studio.warned(dataset, name)


def test_the_fields_of_a_json_caption_that_are_left_out_are_named(studio):
    studio.picture("a.png", None)
    studio.picture("b.png", None)
    studio.text("a.json", '{"character": "mira", "tags": ["smile"], "nl": "She waves.", "width": 64}')
    studio.text("b.json", '{"caption": "a bench", "tags": {"general": ["park"]}, "file_name": "b.png"}')
    dataset = studio.load()
    assert captions(dataset) == {"a.png": "smile", "b.png": "a bench"}
    assert studio.warned(dataset, "not trained on (3): character, nl, tags")


def test_a_table_of_blank_captions_is_told_to_fill_them_in(studio):
    studio.picture("a.png", None)
    for source in (studio.text("metadata.csv", "file_name,text\na.png,\n"), "."):
        with pytest.raises(KilnError, match=r"metadata\.csv.*blank.*fill them in"):
            studio.load(source)


@pytest.mark.parametrize("content", ['{"views": 3}', "{broken", '{"caption": 3}', "[" * 9000], ids=range(4))
def test_json_without_a_caption_is_named(studio, content):
    studio.picture("5_x/a.png", None)
    studio.text("5_x/a.json", content)
    dataset = studio.load()
    assert captions(dataset) == {"a.png": "x"} and studio.warned(dataset, "a.json")
    (studio.root / "5_x").rename(studio.root / "x")
    with pytest.raises(KilnError, match=r"No caption was found.*a\.json"):
        studio.load()


TABLES = {
    "metadata.jsonl": '{"file_name": "a.png", "text": "one, é"}\n{"file_name": "in/b.png", "text": "two"}\n',
    "metadata.csv": 'file_name,text\na.png,"one, é"\nin/b.png,two\n',
    "Metadata.CSV": "\ufeffMy captions;\r\n\r\nImage; Prompt ;\r\na.png;one, é;\r\n;;\r\nin\\b.png;two;\r\n",
    "captions.tsv": "caption\tvideo\none, é\ta.png\ntwo\tin/b.png\n",
    "captions.json": '{"a.png": ["one, é"], "in/b.png": ["two"]}',
    "metadata.json": '[{"image": "a.png", "prompt": "one, é"}, {"image": "in/b.png", "prompt": "two"}]',
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_captions_its_folder_and_may_be_the_source(studio, name):
    for picture in ("a.png", "in/b.png", "conditioning/c.png"):
        studio.picture(f"train/{picture}", None)
    table = studio.text(f"train/{name}", TABLES[name])
    folder = studio.load()
    assert captions(folder) == captions(studio.load(table)) == {"a.png": "one, é", "b.png": "two"}
    assert studio.reasons(folder) == {"c.png": "not listed"}
    assert captions(studio.config("[[datasets]]\nimage_dir = 'train'")) == {"a.png": "one, é"}


def test_caption_files_win_over_a_table_which_is_named(studio):
    studio.picture("a.png", "own")
    studio.text("metadata.csv", "file_name,text,score\na.png,listed,1\nb.png,first,1\nb.png,second,2\ngone.png,x,3")
    assert studio.warned(studio.load(), "metadata.csv")
    studio.picture("b.png", None)
    dataset = studio.load()
    assert [item.variants for item in dataset.items] == [("own",), ("first", "second")]
    assert studio.warned(dataset, "metadata.csv", "a.png") and studio.warned(dataset, "score")
    assert studio.reasons(dataset) == {"gone.png": "not found"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels_v2.json", '{"a.png": "mira"}', "labels_v2.json.*as the source"),
        ("metadata.parquet", "PAR1", "metadata.parquet"),
        ("metadata.csv", "file_name,en_text\na.png,mira", "metadata.csv.*en_text"),
        ("metadata.csv", "a.png,mira", "metadata.csv.*header"),
        ("metadata.csv", "file_name,text\na.png,mira, smiling", "(?i)line 2 .*metadata.csv.*quotes"),
        ("metadata.csv", 'file_name,text\na.png,"mira\nb.png,x', "metadata.csv.*quote"),
        ("metadata.jsonl", '{"file_name": "a.png", }', "metadata.jsonl.*comma"),
    ],
)
def test_captions_that_cannot_be_read_are_named_in_the_error(studio, name, content, message):
    studio.picture("a.png", None)
    studio.text(name, content)
    with pytest.raises(KilnError, match=message):
        studio.load()
