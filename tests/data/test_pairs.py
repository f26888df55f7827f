"""Targets with their references, for edit models."""

import json

import numpy as np
import pytest
from PIL import Image

from framekiln.core.data.load import fingerprint
from framekiln.core.data.pixels import load_pixels, reference_items
from framekiln.core.data.report import as_json, describe, export
from framekiln.core.data.sheet import contact_sheet, is_sheet, save_sheet
from framekiln.core.errors import KilnError
from framekiln.core.paths import Roots

MUSUBI = "[[datasets]]\nresolution = 64\nenable_bucket = true\ncaption_extension = '.txt'\nimage_directory = 'pics'\n"


def make(studio, targets, references):
    for name in targets.split():
        studio.picture(name)
    for name in references.split():
        studio.picture(name, None)


def pairs(studio, dataset):
    def name(path):
        return path.relative_to(studio.root).as_posix()

    return {name(item.path): " ".join(name(each.path) for each in item.references) for item in dataset.items}


def reasons(studio, dataset):
    return {entry.path.relative_to(studio.root).as_posix(): entry.reason for entry in dataset.skipped}


@pytest.mark.parametrize(
    ("target", "references"),
    [
        ("a.png", "references/a.png"),
        ("a.png", "Ref/A.JPG"),
        ("after/a.png", "before/a.webp"),
        ("output/a.png", "input/a.png"),
        ("10_edit/a.png", "control_images/a.png"),
        ("x/target/a.png", "x/source/a.png x/reference/a.png"),
        ("target/cats/a.png", "control/cats/a.png"),
        ("a.png", "control/a.png control_1/a.png control2/a.png control_10/a.png"),
        ("a.png", "control/a_0.png control/a_1.png"),
        ("a.png", "control/a_0001.png control/a_0002.png"),
        ("a.png", "control/a.png control/a_1.png"),
        ("a.png", " ".join(f"refs/a_{number}.png" for number in range(11))),
    ],
)
def test_a_plain_folder_is_paired_by_names(studio, target, references):
    make(studio, target, references)
    dataset = studio.load(references=11)
    assert pairs(studio, dataset) == {target: references} and not dataset.skipped


def test_a_reference_goes_to_the_target_of_its_whole_name(studio):
    make(studio, "a.png a_1.png", "control/a.png control/a_1.png")
    assert pairs(studio, studio.load(references=2)) == {"a.png": "control/a.png", "a_1.png": "control/a_1.png"}


@pytest.mark.parametrize(
    ("references", "missing"),
    [
        ("ref/a.png", "ref/b.*"),
        ("ref1/a.png ref2/a.png ref2/b.png", "ref1/b.*"),
        ("ref1/a.png ref2/a.png ref1/b.png", "ref2/b.*"),
        ("ref/a_0.png ref/a_1.png ref/b_1.png", "ref/b_0.*"),
        ("ref/a.png ref/a_1.png ref/b_1.png", "ref/b.*"),
        ("ref/a_1.png ref/b_1.png ref/b_3.png", "ref/b_2.*"),
        ("ref1/a_0.png ref1/a_1.png ref2/a.png ref1/b_0.png ref2/b.png", "ref1/b_1.*"),
    ],
)
def test_a_missing_reference_is_named_and_none_moves_up(studio, references, missing):
    make(studio, "a.png b.png", references)
    dataset = studio.load(references=3)
    assert studio.names(dataset) == ["a.png"] and reasons(studio, dataset) == {"b.png": f"missing reference: {missing}"}


def test_targets_may_differ_in_their_number_of_references(studio):
    make(studio, "a.png b.png c.png", "ref/a_0.png ref/a_1.png ref/b_0.png ref/b_1.png ref/c.png")
    dataset = studio.load(references=2)
    assert [len(item.references) for item in dataset.items] == [2, 2, 1]
    assert studio.warned(dataset, "1 reference, where others have 2 (1): c.png")
    with pytest.raises(KilnError, match=r"a\.png has 2 references, and the model takes at most 1"):
        studio.load(references=1)


def test_bad_and_leftover_references_are_reported(studio):
    make(studio, "a.png b.png c.png d.png", "ref/a.png ref/gone.png ref/deep/x.png")
    studio.text("ref/b.png", "no picture")
    studio.picture("ref/c.png", None, size=(8, 8))
    studio.clip("ref/d.mp4", 2).with_suffix(".txt").unlink()
    dataset = studio.load(references=1)
    found = reasons(studio, dataset)
    assert studio.names(dataset) == ["a.png"] and len(found) == 5
    for name, words in {
        "b.png": "ref/b.png (not a",
        "c.png": "ref/c.png (too small",
        "d.png": "ref/d.mp4 (a clip",
    }.items():
        assert found[name].startswith(f"bad reference: {words}")
    assert found["ref/gone.png"] == found["ref/deep/x.png"] == "unused reference: no target goes with it"


def test_references_that_match_nothing_are_not_trained_on(studio):
    make(studio, "after/a_after.png", "before/a_before.png")
    dataset = studio.load(references=1)
    assert pairs(studio, dataset) == {"after/a_after.png": ""} and studio.warned(dataset, "target's name", "before")


def test_a_model_without_references_says_that_they_are_not_used(studio):
    make(studio, "pics/a.png pics/b.png", "pics/references/a.png")
    rows = [{"file_name": "pics/a.png", "text": "a", "control_path": "/nowhere/a.png"}, {"image": "pics/b.png"}]
    for dataset in (
        studio.load("pics"),
        studio.load("pics", reference_folders="references"),
        studio.config(MUSUBI + "control_directory = 'pics/references'"),
        studio.config(MUSUBI + "control_directory = 'gone'"),
        studio.config(MUSUBI + "control_directory = 'pics'"),
        studio.load(studio.text("rows.json", json.dumps(rows))),
    ):
        assert pairs(studio, dataset) == {"pics/a.png": "", "pics/b.png": ""}
        assert studio.warned(dataset, "takes no references")


@pytest.mark.parametrize("references", [0, 3])
@pytest.mark.parametrize("folder", ["input", "source", "reference"])
def test_a_folder_of_captioned_pictures_is_still_trained_on(studio, folder, references):
    make(studio, f"a.png {folder}/a.png", "")
    dataset = studio.load(references=references)
    assert pairs(studio, dataset) == {"a.png": "", f"{folder}/a.png": ""} and studio.warned(
        dataset, "references", folder
    )


def test_names_that_leave_doubt(studio):
    make(studio, "one/a.png two/before/a.png two/after/a.png", "one/input/a.png one/input/b.png one/input/c.png")
    assert len(studio.load("one", references=1).items) == 4
    assert pairs(studio, studio.load("two", references=1)) == {"two/after/a.png": "two/before/a.png"}
    assert len(studio.load("two").items) == 2
    make(studio, "three/cats/1.png three/dogs/1.png", "three/control/1.png")
    dataset = studio.load("three", references=1)
    assert set(pairs(studio, dataset).values()) == {""} and studio.warned(dataset, "several folders", "control")


def test_regularisation_pictures_need_no_reference(studio):
    make(studio, "pics/1.png reg/1.png", "control/1.png")
    for named in ("", "control"):
        dataset = studio.load(references=1, reference_folders=named)
        assert pairs(studio, dataset) == {"pics/1.png": "control/1.png", "reg/1.png": ""}


@pytest.mark.parametrize(
    "named", ["pose; depth, maps", 'pose\n"{root}/depth, maps"', "{root}/pics/pose;../depth, maps;"]
)
def test_folders_can_be_named(studio, named):
    make(studio, "pics/a.png pics/pose/a.png", "pics/control/a.png")
    studio.picture("depth, maps/a.png", None)
    dataset = studio.load("pics", references=2, reference_folders=named.format(root=studio.root))
    assert pairs(studio, dataset) == {"pics/a.png": "pics/pose/a.png depth, maps/a.png"}
    assert set(reasons(studio, dataset)) == {"pics/control/a.png"}


def test_named_folders_follow_the_targets_tree(studio):
    make(studio, "new/cats/1.png new/dogs/1.png", "old/cats/1.png old/dogs/1.png all/1.png")
    dataset = studio.load("new", references=2, reference_folders="old, all")
    assert pairs(studio, dataset) == {f"new/{kind}/1.png": f"old/{kind}/1.png all/1.png" for kind in ("cats", "dogs")}
    assert studio.warned(dataset, "several targets of one name (1)", "1.png")


@pytest.mark.parametrize(
    ("named", "message"),
    [("gone", "'gone', but there is no such folder"), (".", "holds the targets"), ("../old", "outside the allowed")],
)
def test_a_named_folder_that_cannot_serve_is_refused(studio, named, message):
    make(studio, "pics/a.png", "old/a.png")
    with pytest.raises(KilnError, match=message):
        studio.load("pics", references=1, reference_folders=named, roots=Roots([studio.root / "pics"], "add a root"))


def ai_toolkit(**keys):
    return json.dumps({"datasets": [{"folder_path": "pics", **keys}]})


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.toml", MUSUBI + "control_directory = 'both'", "both/a_0000.png both/a_0001.png"),
        ("a.toml", "[[directory]]\npath = 'pics'\ncontrol_path = 'two'", "two/a.jpg"),
        ("a.json", ai_toolkit(control_path="two"), "two/a.jpg"),
        ("a.json", ai_toolkit(control_path=["two", "one"]), "two/a.jpg one/a.png"),
        ("a.json", ai_toolkit(control_path_1="one", control_path_2=None, control_path_3="two"), "one/a.png two/a.jpg"),
        ("a.jsonl", '{"image_path": "pics/a.png", "caption": "a", "control_path": "two/a.jpg"}', "two/a.jpg"),
        ("a.jsonl", '{"image": "pics/a.png", "text": "a", "control_path": ["two/a", "one/a"]}', "two/a.jpg one/a.png"),
        ("a.csv", "file,text,control_path_1,Control Path 0\npics/a.png,a,one/a.png,two\\a.jpg", "two/a.jpg one/a.png"),
    ],
    ids=range(8),
)
def test_other_trainers_layouts(studio, name, text, expected):
    make(studio, "pics/a.png", "one/a.png two/a.jpg both/a_0000.png both/a_0001.png")
    dataset = studio.load(studio.text(name, text), references=2)
    assert pairs(studio, dataset) == {"pics/a.png": expected}
    assert not dataset.skipped and not studio.warned(dataset, "control")


@pytest.mark.parametrize("folder", ["control", "depth"])
def test_a_configs_references_inside_its_folder_are_no_targets(studio, folder):
    make(studio, "pics/a.png", f"pics/{folder}/a.png")
    dataset = studio.load(studio.text("a.json", ai_toolkit(control_path=f"pics/{folder}")), references=1)
    assert pairs(studio, dataset) == {"pics/a.png": f"pics/{folder}/a.png"} and not dataset.skipped


def test_a_config_may_train_an_edit_both_ways(studio):
    make(studio, "pics/a.png old/a.png", "")
    config = f"{MUSUBI}control_directory = 'old'\n{MUSUBI.replace('pics', 'old')}control_directory = 'pics'"
    dataset = studio.config(config, references=1)
    assert pairs(studio, dataset) == {"pics/a.png": "old/a.png", "old/a.png": "pics/a.png"} and not dataset.skipped
    with pytest.raises(KilnError, match="control_directory = 'gone'"):
        studio.config(MUSUBI + "control_directory = 'gone'", references=1)


def test_a_table_in_the_folder_gives_references(studio):
    make(studio, "", "a.png b.png c.png d.png x.png y.png")
    rows = ["a.png,one,x.png,y.png", "a.png,two,y.png,", "b.png,three,,y.png", "c.png,four,gone.png,", "d.png,five,,"]
    studio.text("metadata.csv", "\n".join(["file_name,text,control_path_0,control_path_1", *rows]))
    dataset = studio.load(references=2)
    assert [(item.caption, [each.path.name for each in item.references]) for item in dataset.items] == [
        ("one", ["x.png", "y.png"]),
        ("two", ["y.png"]),
    ]
    missing = {"b.png": "control_path_0", "c.png": "gone.png", "d.png": "control_path_0"}
    assert reasons(studio, dataset) == {name: f"missing reference: {what}" for name, what in missing.items()}


@pytest.mark.parametrize("value", [7, {"path": "x.png"}, ["x.png", 7]])
def test_a_reference_that_is_no_path_is_named(studio, value):
    make(studio, "", "a.png x.png")
    rows = studio.text("rows.jsonl", json.dumps({"image_path": "a.png", "caption": "a", "control_path": value}))
    assert studio.warned(studio.load(rows, references=2), "Ignored field", "control_path")


def test_a_reference_of_the_targets_aspect_gets_its_very_crop(studio):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 100, 3), np.uint8))
    studio.picture("a.png", image=noise)
    studio.picture("ref/a_0.bmp", None, image=noise)
    studio.picture("ref/a_1.png", None, size=(201, 140))
    studio.picture("ref/a_2.png", None, size=(100, 340))
    [item] = studio.load(references=3).items
    same, larger, tall = item.references
    assert np.array_equal(load_pixels(reference_items(item)[0]), load_pixels(item))
    assert (same.bucket, same.resized) == (larger.bucket, larger.resized) == (item.bucket, item.resized)
    assert (item.bucket, tall.bucket) == ((80, 48), (32, 112))


@pytest.mark.parametrize(
    ("keys", "bucket"),
    [
        ("", (64, 64)),
        ("control_resolution = [32, 32]", (32, 32)),
        ("qwen_image_edit_control_resolution = 128", (128, 128)),
        ("no_resize_control = true", (96, 96)),
        ("flux_kontext_no_resize_control = true\ncontrol_resolution = 128", (96, 96)),
        ("no_resize_control = true\ncontrol_resolution = 48", (48, 48)),
    ],
)
def test_musubis_sizes_of_a_reference(studio, keys, bucket):
    studio.picture("pics/a.png")
    studio.picture("old/a.png", None, size=(100, 100))
    [item] = studio.config(f"{MUSUBI}control_directory = 'old'\n{keys}", references=1).items
    assert load_pixels(reference_items(item)[0]).shape[1:3] == bucket and item.bucket == (64, 64)


@pytest.mark.parametrize(("source", "named"), [(".", ""), ("pics", "control"), ("a.toml", ""), ("a.jsonl", "")])
def test_the_fingerprint_follows_the_references(studio, source, named):
    make(studio, "pics/a.png", "control/a.png")
    studio.text("a.toml", MUSUBI + "control_directory = 'control'")
    studio.text("a.jsonl", '{"image_path": "pics/a.png", "caption": "a", "control_path": "control/a.png"}')

    def now():
        return fingerprint(studio.root / source, reference_folders=named)

    first = now()
    assert now() == first
    changed = studio.picture("control/a.png", None, size=(96, 96))
    second = now()
    changed.unlink()
    assert len({first, second, now()}) == 3


def test_a_missing_control_folder_does_not_blind_the_fingerprint(studio):
    studio.picture("pics/a.png")
    source = studio.text("a.toml", MUSUBI + "control_directory = 'gone'")
    before = fingerprint(source)
    studio.text("pics/a.txt", "another caption")
    assert fingerprint(source) != before


def test_the_report_the_sheet_and_the_export_show_pairs(studio, tmp_path):
    for name, colour in {"a.png": "lime", "ref/a_0.png": "red", "ref/a_1.png": "blue"}.items():
        studio.picture(name, None if "/" in name else "an edit", image=Image.new("RGB", (64, 64), colour))
    dataset = studio.load(references=2)
    report = as_json(dataset)
    assert "Pairs: 1 item with 2 references." in describe(dataset) and report["pairs"] == 1
    assert [each["path"] for each in report["items"][0]["references"]] == [
        str(r.path) for r in dataset.items[0].references
    ]

    sheet = contact_sheet(dataset)
    cells = [sheet.getpixel((sheet.width * place // 6, 100)) for place in (1, 3, 5)]
    assert cells == [(255, 0, 0), (0, 0, 255), (0, 255, 0)]
    sheet.save(tmp_path / "sheet.png")
    assert is_sheet(tmp_path / "sheet.png", sheet.size)
    with pytest.raises(KilnError, match="one of the dataset's files"):
        save_sheet(dataset, studio.root / "ref/a_0.png")

    export(dataset, tmp_path / "out")
    exported = [Image.open(path).getpixel((0, 0)) for path in sorted((tmp_path / "out").iterdir())]
    assert exported == [(0, 255, 0), (255, 0, 0), (0, 0, 255)]
